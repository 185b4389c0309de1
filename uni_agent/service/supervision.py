"""In the process that runs attempts: carries out the service's decisions, and reports what each attempt does."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from uni_agent.errors import Fault, Kind
from uni_agent.model.clock import Clock
from uni_agent.model.supervisor import Supervisor
from uni_agent.service.events import Phase, PhaseName, Publish, Replied, Step
from uni_agent.service.item import Attempt, Decision, Session
from uni_agent.timeouts import Timeout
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

    @property
    def is_on(self) -> bool:
        return not self._running.is_set()

    async def drained(self) -> None:
        """Return once no request is in flight."""
        await self._idle.wait()

    async def wait(self) -> None:
        """Return once the service is not paused."""
        try:
            while self.is_on:
                async with Timeout(self._timeout):  # `wait_for` would lose a cancellation that comes as the pause ends
                    await self._running.wait()
        except TimeoutError:
            raise Fault(Kind.PAUSE_TIMEOUT, f"the service was paused for more than {self._timeout:g} s") from None

    @contextlib.contextmanager
    def counting_request(self) -> Iterator[None]:
        self._in_flight += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()


class AttemptSupervisor(Supervisor):
    """Holds one attempt's model requests when the service says so, and publishes the attempt's events."""

    def __init__(self, attempt: Attempt, pause: Pause, publish: Publish, prices: Prices | None) -> None:
        self._prices = prices
        self.usage = Usage()  # of this attempt
        self._identity = attempt.item.identity
        self._pause = pause
        self._publish = publish
        self._turns = 0  # in flight; a CLI may have several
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

    async def admission(self, *, direct: bool) -> dict[str, str]:
        """Wait until the agent may start. Returns the options that put its session on the chosen replica."""
        self.enter("ready")
        await self._admitted.wait()
        if direct:  # its requests do not pass through here, so this is the only place where a pause can hold it
            await self._pause.wait()
        self._session_replica = self._replica
        return {"replica": self._replica} if self._replica else {}

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        self._turns += 1
        try:
            await self._wait_if_held()
            yield
        finally:
            self._turns -= 1
            if not self._turns:
                self.enter("tools")

    @contextlib.asynccontextmanager
    async def request(self, clock: Clock) -> AsyncIterator[None]:
        # A reply can stop the run, as at --max-cost. If the tools then answer without a wait, the cancellation has not
        # been raised yet, and one more request would be sent and paid for.
        if (task := asyncio.current_task()) and task.cancelling():
            await asyncio.sleep(0)
        if self._pause.is_on:
            with clock.paused():
                await self._pause.wait()
        with self._pause.counting_request():
            yield

    async def _wait_if_held(self) -> None:
        """This wait needs no time limit, as the scheduler ends each hold after `Item.max_held` seconds."""
        if held := not self._admitted.is_set():
            self.enter("held")
            await self._admitted.wait()
        if held or self._turns == 1:
            self.enter("model")
        if self.session and self._session_replica != self._replica:
            self._session_replica = self._replica
            await self.session.move(self._replica)

    def replied(self, usage: Usage, *, main: bool = True) -> None:
        usage = self._prices.applied_to(usage) if self._prices else usage
        self.usage += usage
        self._publish(Replied(usage, main, **self._identity))

    def stepped(self, number: int) -> None:
        self._publish(Step(number, **self._identity))

    def enter(self, phase: PhaseName) -> None:
        self._publish(Phase(phase, **self._identity))
