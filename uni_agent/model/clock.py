"""The agent's time limit, which does not count waiting that is not the agent's doing."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterator

from uni_agent.timeouts import Timeout


class Clock:
    """It runs unless it is paused. While a request has paused it, the model's writing is charged token by token.

    With `wall` it runs for as long as a request is at the endpoint, so the endpoint's own queue counts.
    """

    def __init__(self, wall: bool = False) -> None:
        self.wall = wall
        self._timeout: Timeout | None = None
        self._pauses = 0
        self._left = math.inf
        self._counted_until = 0.0

    @contextlib.asynccontextmanager
    async def limit(self, seconds: float) -> AsyncIterator[None]:
        """Cancel the body when its time is used up."""
        timeout = Timeout(seconds)
        try:
            async with timeout as self._timeout:
                self._left, self._counted_until = seconds, timeout.now()
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            self._timeout = None

    def now(self) -> float:
        """Seconds on a clock that stands still only while this process is frozen."""
        return self._timeout.now() if self._timeout else time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._change(pauses=1)
        try:
            yield
        finally:
            self._change(pauses=-1)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Undo the caller's own pause for a while."""
        self._change(pauses=-1)
        try:
            yield
        finally:
            self._change(pauses=1)

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def charge(self, seconds: float) -> float:
        """Count the last `seconds`, as far as they are not counted yet. Returns what that came to."""
        if not self._pauses:
            return 0
        now = self.now()
        seconds = max(min(seconds, now - self._counted_until), 0)
        self._counted_until = now
        self.add(-seconds)
        return seconds

    def add(self, seconds: float) -> None:
        """Give the agent time back, such as that of a request that failed. A negative amount takes time away."""
        self._change(seconds=seconds)

    def _change(self, pauses: int = 0, seconds: float = 0) -> None:
        now = self.now()
        if not self._pauses:
            self._left -= now - self._counted_until
        if not self._pauses or not self._pauses + pauses:
            self._counted_until = now
        self._pauses += pauses
        self._left += seconds
        if self._timeout:
            self._timeout.restart(None if self._pauses and self._left > 0 else max(self._left, 0))
