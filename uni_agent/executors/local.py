"""Runs attempts on this event loop. Each Ray worker has one of these too."""

from __future__ import annotations

import contextlib
import logging
from typing import Self

from uni_agent.errors import Fault
from uni_agent.executors.base import ExecutorSettings
from uni_agent.executors.images import Prefetcher, holding
from uni_agent.limits import room_for_files
from uni_agent.model import ModelPool
from uni_agent.sandbox import SandboxSpec, load_provider
from uni_agent.service.attempt import run_attempt
from uni_agent.service.events import EndpointChanged, Publish
from uni_agent.service.item import Attempt, Decision, Result
from uni_agent.service.supervision import AttemptSupervisor, Pause

log = logging.getLogger("uni_agent")


class LocalExecutor:
    def __init__(self, settings: ExecutorSettings, publish: Publish) -> None:
        self.pool = ModelPool(settings.outage_timeout, lambda change: publish(EndpointChanged(change)))
        self.pausing = Pause(settings.pause_timeout)
        self._concurrency = settings.concurrency
        self._prices = settings.prices
        self._publish = publish
        self._supervisors: dict[str, AttemptSupervisor] = {}
        self._prefetcher = Prefetcher()
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._stack.enter_context(room_for_files(self._concurrency))
        self._stack.push_async_callback(self.pool.close)
        self._stack.push_async_callback(self._prefetcher.close)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    async def run(self, attempt: Attempt) -> Result:
        supervisor = self._supervisors[attempt.item.log_id] = AttemptSupervisor(
            attempt, self.pausing, self._publish, self._prices
        )
        try:
            async with holding([attempt.item.config.sandbox, attempt.item.config.grading_sandbox]):
                return await run_attempt(attempt, self.pool, supervisor)
        finally:
            del self._supervisors[attempt.item.log_id]

    def decide(self, rollout_id: str, decision: Decision) -> None:
        if supervisor := self._supervisors.get(rollout_id):
            supervisor.apply(decision)

    def expect(self, specs: list[SandboxSpec]) -> None:
        self._prefetcher.expect(specs)

    async def check_provider(self, spec: SandboxSpec) -> None:
        await load_provider(spec.provider).preflight(spec)

    async def remove_leftovers(self, specs: list[SandboxSpec]) -> None:
        for spec in specs:
            try:
                await load_provider(spec.provider).clean(spec.label, spec.options)
            except Fault as fault:
                log.warning("Sandboxes of an earlier launch may remain. Run `uni-agent clean` after the run: %s", fault)

    async def pause(self) -> None:
        self.pausing.set(True)
        await self.pausing.drained()

    def resume(self) -> None:
        self.pausing.set(False)
