"""Where attempts run: in this process, or on Ray workers. Importing this package loads neither."""

from __future__ import annotations

from typing import TYPE_CHECKING

from uni_agent.executors.ray import wants_ray

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager

    from uni_agent.executors.base import Executor, ExecutorSettings
    from uni_agent.service.events import Publish


def open_executor(
    workers: int | None, settings: ExecutorSettings, publish: Publish
) -> AbstractAsyncContextManager[Executor]:
    if wants_ray(workers):
        from uni_agent.executors.ray.executor import RayExecutor

        return RayExecutor(workers, settings, publish)
    from uni_agent.executors.local import LocalExecutor

    return LocalExecutor(settings, publish)
