"""Lets verl's trainer run with no GPU. Name this module in VERL_USE_EXTERNAL_MODULES; docs/training.md has the rest."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import SimpleNamespace

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

NO_OPS = ("empty_cache", "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
REPLICA = "uni_agent.framework.replica"


@PlatformRegistry.register(platform="cpu")
class PlatformCPU(PlatformCUDA):  # type: ignore[misc]
    """Tensors stay on the CPU. Ray still hands out a "GPU", which is only bookkeeping."""

    device_name = "cpu"
    device_module = SimpleNamespace(
        **vars(torch.cpu),
        **dict.fromkeys(NO_OPS, lambda: 0),
        mem_get_info=lambda: (0, 0),
        get_device_name=lambda: "CPU",
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
    )

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def set_allocator_settings(self, settings: str) -> None:
        pass

    def nvtx_range(self, msg: str) -> AbstractContextManager[None]:
        return nullcontext()


# These ask for the platform as they are imported, so they come after it.
from verl.utils.distributed import initialize_global_process_group_ray  # noqa: E402
from verl.workers.rollout.base import _ROLLOUT_REGISTRY  # noqa: E402
from verl.workers.rollout.replica import RolloutReplicaRegistry  # noqa: E402

initialize_global_process_group_ray.__defaults__ = (None, "gloo")  # torch refuses verl's "cpu:gloo,cpu:gloo"
_ROLLOUT_REGISTRY["cpu", "async"] = f"{REPLICA}.WeightSender"
RolloutReplicaRegistry.register("cpu", lambda: import_module(REPLICA).EngineReplica)
