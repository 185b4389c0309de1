"""The agent's time limit, which does not run while the endpoint is the one at fault."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator


class Clock:
    def __init__(self) -> None:
        self.expired = False
        self._timeout: asyncio.Timeout | None = None
        self._pauses = 0
        self._left = 0.0

    @contextlib.asynccontextmanager
    async def limit(self, seconds: float) -> AsyncIterator[None]:
        """Cancel the body when its time is used up, and set `expired`."""
        timeout = asyncio.timeout(seconds)
        try:
            async with timeout as self._timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            self.expired = True
        finally:
            self._timeout = None

    @contextlib.contextmanager
    def paused(self, refund: float = 0) -> Iterator[None]:
        """Stop the clock, and give back `refund` seconds that were already lost."""
        now = asyncio.get_running_loop().time
        if not self._pauses and self._timeout and not self._timeout.expired():
            self._left = (self._timeout.when() or 0) - now() + refund
            self._timeout.reschedule(None)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses and self._timeout and not self._timeout.expired():
                self._timeout.reschedule(now() + self._left)
