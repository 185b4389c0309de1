"""verl's config for `uni-agent run-verl`: the trainer's defaults, with the flags and the task config over them."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Any

from uni_agent.framework.options import VerlOptions
from uni_agent.framework.settings import DEFAULT_GATEWAYS
from uni_agent.model import ModelConfig

log = logging.getLogger("uni_agent.framework")
ADAPTER = "uni_agent.framework.entry.AgentFrameworkRolloutAdapter"
RUNNER = "task"
PROMPT_LENGTH = 4096  # verl wants the context in two parts; a run limits only their sum
DEFAULT_CONTEXT = 32_768


def context_length(options: VerlOptions, models: Sequence[ModelConfig], stated: int | None) -> int:
    """The task config's longest, within what the checkpoint states, past which verl refuses to start."""
    wanted = options.max_model_len or max(model.max_total_tokens or stated or DEFAULT_CONTEXT for model in models)
    if stated and wanted > stated:
        log.warning(
            "%s has a context of %d tokens, so that is used in place of %d.", options.model_path, stated, wanted
        )
    return min(wanted, stated or wanted)


def build_config(options: VerlOptions, model: ModelConfig, context: int, storage_units: int) -> Any:
    import hydra
    import verl
    from omegaconf import OmegaConf

    with hydra.initialize_config_dir(os.path.join(verl.__path__[0], "trainer", "config"), version_base=None):
        config = hydra.compose("ppo_trainer")
    path = os.path.expanduser(options.model_path)
    prompt_length = min(PROMPT_LENGTH, context // 2)
    rollout = _rollout(options, model) | {"max_model_len": context}
    values = {
        "algorithm": {"adv_estimator": "grpo"},  # nothing is trained, but with these two the config is a valid one
        "actor_rollout_ref.actor.use_dynamic_bsz": True,
        "actor_rollout_ref.model.path": os.path.abspath(path) if os.path.isdir(path) else path,
        "actor_rollout_ref.rollout": rollout,
        "data": {"max_prompt_length": prompt_length, "max_response_length": context - prompt_length},
        "trainer": {"nnodes": rollout["nnodes"], "n_gpus_per_node": rollout["n_gpus_per_node"]},
        "transfer_queue.enable": True,
        "transfer_queue.backend.SimpleStorage": {"num_data_storage_units": storage_units, "total_storage_size": 10**8},
    }
    for key, value in values.items():
        OmegaConf.update(config, key, _literal(value), force_add=True)
    return config


def _rollout(options: VerlOptions, model: ModelConfig) -> dict[str, Any]:
    sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": -1} | model.sampling() | {"n": options.n}
    shape = (options.nnodes, options.n_gpus_per_node, options.tensor_parallel_size) if options.on_gpus else (1, 1, 1)
    runner = {
        "max_concurrent_sessions": options.concurrency,
        "runner_kwargs": {"task_config_path": options.task_config, "model_name": model.model_name},
    }
    framework = {
        "gateway_count": options.gateway_count or (DEFAULT_GATEWAYS if options.on_gpus else 1),
        "log_dir": options.log_dir,
        "attempts": options.attempts,
        "outage_timeout": options.outage_timeout,
        "agent_runners": {RUNNER: runner},
    }
    return {
        **sampling,
        **dict(zip(("nnodes", "n_gpus_per_node", "tensor_model_parallel_size"), shape, strict=True)),
        "val_kwargs": sampling | {"do_sample": sampling["temperature"] > 0},
        "name": options.engine,
        "load_format": "auto",  # verl's default, "dummy", is random weights
        "disable_log_stats": False,  # or vLLM does not report the size of its cache
        "free_cache_engine": False,
        "gpu_memory_utilization": options.gpu_memory_utilization,
        "calculate_log_probs": True,
        "enable_rollout_routing_replay": options.enable_rollout_routing_replay,
        "multi_turn": {"enable": True, "format": options.tool_parser or "auto"},
        "agent": {"agent_loop_manager_class": ADAPTER},
        "custom": {"agent_framework": framework},
    }


def _literal(value: Any) -> Any:
    """OmegaConf would evaluate `${...}` in a path or a name."""
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    return value.replace("${", r"\${") if isinstance(value, str) else value
