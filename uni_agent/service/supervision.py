"""In the process that runs attempts: carries out the service's decisions, and reports what each attempt does."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from uni_agent.errors import Fault, Kind
from uni_agent.model.supervisor import Supervisor
from uni_agent.service.events import Phase, PhaseName, Publish, Replied, Step
from uni_agent.service.item import Attempt, Decision, Session
from uni_agent.usage import Prices, Usage


class Pause:
    """Counts this process's model requests in flight, and holds new ones while the service is paused."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._in_flight = 0
        self._running, self._idle = asyncio.Event(), asyncio.Event()
        self._running.set()
        self._idle.set()

    def set(self, paused: bool) -> None:
        if paused:
            self._running.clear()
        else:
            self._running.set()

    async def drained(self) -> None:
        """Return once no request is in flight."""
        await self._idle.wait()

    async def wait(self) -> None:
        """Return once the service is not paused."""
        try:
            while not self._running.is_set():
                await asyncio.wait_for(self._running.wait(), self._timeout)
        except TimeoutError:
            raise Fault(Kind.PAUSE_TIMEOUT, f"the service was paused for more than {self._timeout:g} s") from None

    def request_started(self) -> None:
        self._in_flight += 1
        self._idle.clear()

    def request_ended(self) -> None:
        self._in_flight -= 1
        if not self._in_flight:
            self._idle.set()


class AttemptSupervisor(Supervisor):
    def __init__(self, attempt: Attempt, pause: Pause, publish: Publish, prices: Prices | None) -> None:
        self._prices = prices
        self.usage = Usage()  # of this attempt
        self._identity = attempt.item.identity
        self._pause = pause
        self._publish = publish
        self._requests = 0  # in flight; a CLI may have several
        self._admitted = asyncio.Event()
        self._replica = self._session_replica = ""  # as decided, and as the session was last told
        self.session: Session | None = None
        if not attempt.scheduled:
            self._admitted.set()

    def apply(self, decision: Decision) -> None:
        self._replica = decision.replica
        if decision.may_call_model:
            self._admitted.set()
        else:
            self._admitted.clear()

    async def admission(self) -> dict[str, str]:
        """Wait until the agent may start. Returns the options that put its session on the chosen replica."""
        self.enter("ready")
        await self._admitted.wait()
        self._session_replica = self._replica
        return {"replica": self._replica} if self._replica else {}

    @contextlib.asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        self._requests += 1
        try:
            await self._wait_if_held()
            await self._pause.wait()
            self._pause.request_started()
            try:
                yield
            finally:
                self._pause.request_ended()
        finally:
            self._requests -= 1
            if not self._requests:
                self.enter("tools")

    async def _wait_if_held(self) -> None:
        """The scheduler sees to it that no hold lasts for ever."""
        if held := not self._admitted.is_set():
            self.enter("held")
            await self._admitted.wait()
        if held or self._requests == 1:
            self.enter("model")
        if self.session and self._session_replica != self._replica:
            self._session_replica = self._replica
            await self.session.move(self._replica)

    def replied(self, usage: Usage) -> None:
        usage = self._prices.applied_to(usage) if self._prices else usage
        self.usage += usage
        self._publish(Replied(usage, **self._identity))

    def stepped(self, number: int) -> None:
        self._publish(Step(number, **self._identity))

    def enter(self, phase: PhaseName) -> None:
        self._publish(Phase(phase, **self._identity))
