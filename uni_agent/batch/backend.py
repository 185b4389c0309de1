"""Where a batch's rollouts go. The batch layer knows only `Backend`."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Protocol

from uni_agent.batch.manifest import build_manifest
from uni_agent.batch.options import RunOptions
from uni_agent.batch.plan import Plan
from uni_agent.config import RunEndpoint, TaskConfigFile
from uni_agent.errors import Fault
from uni_agent.executors.ray import wants_ray
from uni_agent.limits import raise_file_limit
from uni_agent.sandbox import load_provider
from uni_agent.service.attempt import LocalExecutor
from uni_agent.service.core import Runner
from uni_agent.service.item import Executor, Item, Result, SessionSource

if TYPE_CHECKING:
    from uni_agent.executors.ray.executor import RayExecutor


class Submitter(Protocol):
    async def submit(self, item: Item) -> Result: ...


class Backend:
    """Rollouts against a model API. Other modes override what differs."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self._local: LocalExecutor | None = None
        self._ray: RayExecutor | None = None

    def task_config(self) -> TaskConfigFile:
        return TaskConfigFile.load(self.options.task_config, self.options.set)

    def endpoint(self) -> RunEndpoint:
        return RunEndpoint(self.options.base_url, self.options.api_key, self.options.model)

    def model_path(self) -> str | None:
        return None

    def about(self, plan: Plan) -> dict[str, Any]:
        """What the journal and the result say of the run as a whole."""
        path = self.model_path()
        names = [config.agent.model.model_name for config in plan.first.values() if config.make_agent().needs_model]
        served = next(filter(None, names), None)
        return {
            "data_path": self.options.data_path,
            "task_config": self.options.task_config,
            "model_path": path,
            "served_model_name": served or path,
            "manifest": build_manifest(plan, path or served),
        }

    def note(self) -> str:
        """A few words for the progress line, on why nothing moves."""
        down = self._local and any(gate.down for gate in self._local.pool.gates.values())
        if down or (self._ray and self._ray.endpoint_down):
            return f"(the endpoint is down; waiting up to {self.options.outage_timeout:g} s)"
        return self._ray.note() if self._ray else ""

    @contextlib.asynccontextmanager
    async def open(self, plan: Plan, concurrency: int, resumed: bool) -> AsyncIterator[Submitter]:
        """Start what the rollouts need. BadInput from here means that nothing has run."""
        async with self.executor(plan, concurrency, resumed) as executor, self.sessions(plan) as sessions:
            yield Runner(executor, concurrency=concurrency, attempts=self.options.attempts, sessions=sessions)

    @contextlib.asynccontextmanager
    async def executor(self, plan: Plan, concurrency: int, resumed: bool) -> AsyncIterator[Executor]:
        if wants_ray(self.options.workers):
            from uni_agent.executors.ray.executor import RayExecutor

            workers, patience, specs = self.options.workers, self.options.outage_timeout, plan.sandboxes.values()
            async with RayExecutor(workers, concurrency, patience, sandboxes=specs, clean=resumed) as self._ray:
                yield self._ray
            return
        raise_file_limit(concurrency)
        for name, spec in plan.sandboxes.items():
            await load_provider(name).preflight(spec)
            if resumed:
                with contextlib.suppress(Fault):  # what cannot be removed now ends at its lifetime
                    await load_provider(name).clean(spec.label, spec.options)
        self._local = LocalExecutor(self.options.outage_timeout)
        async with contextlib.aclosing(self._local):
            yield self._local

    @contextlib.asynccontextmanager
    async def sessions(self, plan: Plan) -> AsyncIterator[SessionSource | None]:
        yield None
