#!/usr/bin/env bash
# Usage: grpo.sh react|claude_code [hydra overrides]
# GRPO on SWE-rebench, with validation on SWE-bench Verified, for 8 nodes of 8 GPUs. See docs/training.md.
set -euo pipefail
AGENT=${1:?Give the agent: react or claude_code.}
shift
TASK_CONFIG=$(cd "$(dirname "$0")" && pwd)/$AGENT.yaml
[ -f "$TASK_CONFIG" ] || { echo "There is no $TASK_CONFIG. Give the agent: react or claude_code." >&2; exit 2; }
DATA=${DATA:-$HOME/data/swe_agent} OUT=${OUT:-$HOME/train} NAME=${NAME:-grpo-$AGENT}
MODEL_PATH=${MODEL_PATH:-Qwen/Qwen3-Coder-30B-A3B-Instruct}

# Claude Code's system prompt and tools need more room than ReAct's.
if [ "$AGENT" = claude_code ]; then PROMPT=32768 RESPONSE=98304; else PROMPT=16384 RESPONSE=49152; fi
CONTEXT_PARALLEL=$(((PROMPT + RESPONSE) / 32768))

ACTOR=actor_rollout_ref.actor ROLLOUT=actor_rollout_ref.rollout
FRAMEWORK=+$ROLLOUT.custom.agent_framework
exec python3 -m verl.trainer.main_ppo \
    model_engine=megatron actor_rollout_ref.model.path="$MODEL_PATH" \
    data.train_files="$DATA/swe_rebench_filtered.parquet" data.val_files="$DATA/swe_bench_verified.parquet" \
    data.train_batch_size=64 data.max_prompt_length=$PROMPT data.max_response_length=$RESPONSE \
    algorithm.adv_estimator=grpo algorithm.rollout_correction.rollout_is=token \
    trainer.v1.trainer_mode=colocate_async trainer.nnodes=8 trainer.n_gpus_per_node=8 \
    trainer.total_epochs=3 trainer.test_freq=20 trainer.save_freq=10 trainer.logger='[console,file]' \
    trainer.project_name=uni-agent trainer.experiment_name="$NAME" trainer.default_local_dir="$OUT/$NAME" \
    $ACTOR.optim.lr=1e-6 $ACTOR.ppo_mini_batch_size=32 $ACTOR.clip_ratio_high=0.28 \
    $ACTOR.use_dynamic_bsz=True $ACTOR.ppo_max_token_len_per_gpu=32768 \
    $ACTOR.megatron.tensor_model_parallel_size=4 $ACTOR.megatron.context_parallel_size=$CONTEXT_PARALLEL \
    $ACTOR.megatron.expert_model_parallel_size=8 $ACTOR.megatron.expert_tensor_parallel_size=1 \
    $ACTOR.megatron.param_offload=True $ACTOR.megatron.optimizer_offload=True \
    $ROLLOUT.name=vllm $ROLLOUT.tensor_model_parallel_size=4 $ROLLOUT.gpu_memory_utilization=0.7 \
    $ROLLOUT.max_model_len=$((PROMPT + RESPONSE)) $ROLLOUT.disable_log_stats=False \
    $ROLLOUT.n=8 $ROLLOUT.temperature=1.0 $ROLLOUT.calculate_log_probs=True \
    $ROLLOUT.val_kwargs.temperature=0.8 $ROLLOUT.val_kwargs.top_p=0.9 $ROLLOUT.val_kwargs.do_sample=True \
    $ROLLOUT.multi_turn.format=qwen3_coder \
    +$ROLLOUT.agent.agent_loop_manager_class=uni_agent.framework.entry.AgentFrameworkRolloutAdapter \
    $FRAMEWORK.log_dir="$OUT/logs" $FRAMEWORK.run_id="$NAME" $FRAMEWORK.keep_steps=20 \
    $FRAMEWORK.agent_runners.task.max_concurrent_sessions=1024 \
    $FRAMEWORK.agent_runners.task.runner_kwargs.task_config_path="$TASK_CONFIG" \
    "$@"
