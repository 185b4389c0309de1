"""Train the tiny policy with verl's own GRPO trainer on the CPU, and print the curve. `make train-demo` runs this.

python verl_cpu.py FOLDER [hydra overrides, such as trainer.v1.trainer_mode=colocate_async]

FOLDER gets the policy, train.log, metrics.jsonl and logs/.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout"))
FRAMEWORK, RAY = f"+{ROLLOUT}.custom.agent_framework", "ray_kwargs.ray_init"

TRAINING = f"""
    algorithm.adv_estimator=grpo trainer.total_training_steps=6 trainer.total_epochs=1000 trainer.logger=[file]
    trainer.val_before_train=False data.train_files=rows.jsonl data.val_files=rows.jsonl data.train_batch_size=4
    data.max_prompt_length=1024 data.max_response_length=256 {MODEL}.path=${{oc.env:POLICY}}/model
    {ACTOR}.optim.lr=1e-3 {ACTOR}.ppo_mini_batch_size=4 {ACTOR}.use_dynamic_bsz=True
    {ROLLOUT}.n=8 {ROLLOUT}.calculate_log_probs=True {ROLLOUT}.multi_turn.format=hermes
    +{ROLLOUT}.agent.agent_loop_manager_class=uni_agent.framework.entry.AgentFrameworkRolloutAdapter
    {FRAMEWORK}.agent_runners.task.runner_kwargs.task_config_path=task.json {FRAMEWORK}.log_dir=logs
"""
ON_A_CPU = f"""
    trainer.device=cpu trainer.nnodes=1 trainer.n_gpus_per_node=1 data.dataloader_num_workers=0 reward.num_workers=1
    {RAY}.num_cpus=8 +{RAY}.num_gpus=1 +{RAY}.address=local +{RAY}.include_dashboard=False
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    {MODEL}.use_remove_padding=False +{MODEL}.override_config.attn_implementation=sdpa
    {ACTOR}.strategy=fsdp2 +{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp32
    {ACTOR}.use_torch_compile=False {ACTOR}.fsdp_config.use_torch_compile=False
    {ROLLOUT}.name=cpu {ROLLOUT}.tensor_model_parallel_size=1 {FRAMEWORK}.gateway_count=1 {FRAMEWORK}.workers=0
"""
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "uni_agent.framework.cpu_platform",
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # verl lists its FSDP engine under that name
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "RAY_raylet_start_wait_time_s": "300",  # a busy machine needs more than Ray's own limits
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
}


def show(line):
    entry = json.loads(line)
    if (reward := entry["data"].get("critic/score/mean")) is not None:
        difference = entry["data"]["training/rollout_probs_diff_max"]
        print(f"{entry['step']:4}  {reward:6.2f}  {'#' * round(30 * reward):30}  {difference:.1e}", flush=True)


def train(folder, overrides):
    """Run the trainer, and show each step as its logger writes it. Returns the exit status."""
    metrics = folder / "metrics.jsonl"
    metrics.write_text("")
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *TRAINING.split(), *ON_A_CPU.split(), *overrides]
    print(f"Starting verl, which takes about a minute.\n\nStep  Reward  {'':30}  Sampler against trainer", flush=True)
    with tempfile.TemporaryDirectory() as short, open(folder / "train.log", "w") as log:  # Ray's sockets lie in `short`
        env = os.environ | ENVIRONMENT | {"POLICY": str(folder), "VERL_FILE_LOGGER_PATH": str(metrics)}
        with subprocess.Popen(command, cwd=folder, env=env | {"RAY_TMPDIR": short}, stdout=log, stderr=log) as trainer:
            shown, status = 0, None
            while status is None:
                time.sleep(0.5)
                status, lines = trainer.poll(), metrics.read_text().split("\n")[:-1]
                for line in lines[shown:]:
                    show(line)
                shown = len(lines)
    return status


def main(folder, overrides):
    if not (folder / "model/model.safetensors").exists():
        print("Making the policy.", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name("tiny_policy.py"), folder], check=True)
    if train(folder, overrides):
        sys.exit(f"The trainer failed. See {folder / 'train.log'}")
    print("\nThe last column is the largest difference between the two sides' probabilities of a sampled token.")
    print(f"To read the rollouts: uni-agent view --log-dir {folder / 'logs'}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
