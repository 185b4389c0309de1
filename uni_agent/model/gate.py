"""What all the rollouts of a process know about one endpoint, so that they hold back together."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from uni_agent.errors import Fault, Kind
from uni_agent.retries import backoff
from uni_agent.timeouts import Timeout

Probe = Callable[[], Awaitable[bool]]

# With this many pauses for 429s, over this many seconds, and no success between them, the quota seems used up.
STARVED_PAUSES = 6
STARVED_SECONDS = 60
DOWN_FOR = 10  # seconds for which other processes hold back after each failed test of an endpoint


@dataclass(frozen=True)
class EndpointChange:
    """What one process has found out about an endpoint. The service passes it on to the others."""

    endpoint: str  # the name of its gate
    state: Literal["answered", "throttled", "down", "back"]
    seconds: float = 0  # for which no request should go out


class Gate:
    """After a 429 no request goes out for a while, and then fewer at once; each success lets one more through."""

    def __init__(
        self, name: str, outage_timeout: float, report: Callable[[EndpointChange], None] = lambda _: None
    ) -> None:
        self.name = name
        self._report = report
        self.outage_timeout = outage_timeout
        self.back_since = -math.inf  # when the last outage ended
        self.down = False
        self._closed_until = 0.0
        self._pauses = 0  # since the last success
        self._first_pause = 0.0
        self._width = math.inf
        self._in_flight = 0
        self._queue: deque[asyncio.Future[None]] = deque()
        self._watch: asyncio.Task[bool | None] | None = None

    @property
    def is_open(self) -> bool:
        return not self.down and self._in_flight < self._width and self.closed_for == 0

    @property
    def closed_for(self) -> float:
        return max(self._closed_until - time.monotonic(), 0)

    @property
    def starved(self) -> bool:
        """Requests that go out one by one would take hours to each find this out for itself."""
        return self._pauses >= STARVED_PAUSES and time.monotonic() - self._first_pause >= STARVED_SECONDS

    async def wait(self) -> None:
        """Return once the endpoint is neither down nor telling us to back off."""
        while self.down or self.closed_for:
            if self.down:
                await self._outcome_of_watch()
            await asyncio.sleep(min(self.closed_for, 1))  # `apply` may open it early

    async def enter(self) -> None:
        await self.wait()
        while self._in_flight >= self._width:
            turn = asyncio.get_running_loop().create_future()
            self._queue.append(turn)
            try:
                await turn
                await self.wait()
            except (asyncio.CancelledError, Fault):
                self._wake()  # this turn, if it had come, goes to the next in line
                raise
        self._in_flight += 1

    def leave(self) -> None:
        self._in_flight -= 1
        self._wake()

    def _wake(self) -> None:
        room = self._width - self._in_flight
        while room > 0 and self._queue:
            if not (turn := self._queue.popleft()).done():
                turn.set_result(None)
                room -= 1

    def succeeded(self) -> None:
        self._width += 1
        self._pauses = 0

    def throttle(self, seconds: float) -> None:
        self._narrow(seconds)
        self._report(EndpointChange(self.name, "throttled", seconds))

    def apply(self, change: EndpointChange) -> None:
        """Act on what another process has found. It is not reported again."""
        if change.state == "throttled":
            self._narrow(change.seconds)
        elif change.state == "down":
            self.close_for(change.seconds)
        elif change.state == "back":
            self.back_since, self._closed_until = time.monotonic(), 0

    def _narrow(self, seconds: float) -> None:
        if not self.closed_for:
            self._width = max(1, int(0.7 * min(self._width, self._in_flight + 1)))
            self._first_pause = self._first_pause if self._pauses else time.monotonic()
            self._pauses += 1
        self.close_for(seconds)

    def close_for(self, seconds: float) -> None:
        self._closed_until = max(self._closed_until, time.monotonic() + seconds)

    async def ride_out(self, probe: Probe) -> bool:
        """If the endpoint is down, wait until it is back and return True. One probe serves all who ask."""
        if not self._watch or self._watch.done():
            self._watch = asyncio.create_task(self._watch_endpoint(probe))
        return await self._outcome_of_watch()

    async def _outcome_of_watch(self) -> bool:
        assert self._watch
        was_down = await asyncio.shield(self._watch)
        if was_down is None:
            raise Fault(Kind.OUTAGE, f"{self.name} went away, and was not back within {self.outage_timeout:g} s")
        return was_down

    async def _watch_endpoint(self, probe: Probe) -> bool | None:
        """False if it is up, True if it was down and came back, None if the deadline passed."""
        if await probe():
            self._pauses = 0
            return False
        self.down = True
        try:
            async with Timeout(self.outage_timeout):
                failures = 0
                while not await probe():
                    self._report(EndpointChange(self.name, "down", DOWN_FOR))
                    await asyncio.sleep(backoff(failures := failures + 1, most=5))
        except TimeoutError:
            return None
        finally:
            self.down = False
        self.back_since, self._pauses = time.monotonic(), 0
        self._report(EndpointChange(self.name, "back"))
        return True

    def close(self) -> None:
        if self._watch:
            self._watch.cancel()
