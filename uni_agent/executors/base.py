"""What the service asks of an executor. An executor makes no decisions of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from uni_agent.sandbox import SandboxSpec
from uni_agent.service.item import Attempt, Decision, Result
from uni_agent.usage import Prices


@dataclass(frozen=True)
class ExecutorSettings:
    concurrency: int  # the most attempts that it will be given at once
    outage_timeout: float = 600
    pause_timeout: float = 3600
    prices: Prices | None = None


class Executor(Protocol):
    async def run(self, attempt: Attempt) -> Result:
        """A lost worker raises a Fault. When cancelled, it returns only after the sandbox has stopped."""

    def decide(self, rollout_id: str, decision: Decision) -> None:
        """Pass the scheduler's decision on to a running attempt."""

    def expect(self, specs: list[SandboxSpec]) -> None:
        """These sandboxes will be needed next, so their images may be pulled now. It replaces the last such list."""

    async def check_provider(self, spec: SandboxSpec) -> None:
        """Raise BadInput if such a sandbox cannot start wherever attempts run."""

    async def remove_leftovers(self, specs: list[SandboxSpec]) -> None:
        """Remove the sandboxes under these labels. No attempt may be running."""

    async def pause(self) -> None:
        """Hold new model requests, and return once none is in flight."""

    def resume(self) -> None: ...
