"""Time limits that do not count the time during which this process was frozen, as by SIGSTOP or a suspended VM.

While a limit is running, a timer ticks on its event loop. A tick that comes very late shows a freeze.
"""

from __future__ import annotations

import asyncio
import weakref
from types import TracebackType
from typing import Self

TICK = 0.25
FROZEN_AFTER = 0.75  # a longer gap between two ticks is a freeze


class _Ticker:
    """The time of one event loop, less its freezes."""

    def __init__(self) -> None:
        self.users = 0
        self.frozen = 0.0
        self._last: float | None = None  # None while it does not tick

    def now(self, loop: asyncio.AbstractEventLoop) -> float:
        now = loop.time()
        if self._last is None:
            loop.call_later(TICK, self._tick, loop)
        elif now - self._last > FROZEN_AFTER:
            self.frozen += now - self._last - TICK
        self._last = now
        return now - self.frozen

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        self.now(loop)
        if self.users:
            loop.call_later(TICK, self._tick, loop)
        else:
            self._last = None


_tickers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Ticker] = weakref.WeakKeyDictionary()


class Timeout:
    """`async with Timeout(seconds)` works as `asyncio.timeout(seconds)` does, but a freeze does not count."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._timeout = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None
        self._deadline: float | None = None

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._ticker = _tickers.get(self._loop) or _tickers.setdefault(self._loop, _Ticker())
        await self._timeout.__aenter__()
        self._ticker.users += 1
        self.restart(self._seconds)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._ticker.users -= 1
        if self._timer:
            self._timer.cancel()
        await self._timeout.__aexit__(kind, error, traceback)

    def now(self) -> float:
        """The time on a clock that stands still during a freeze."""
        return self._ticker.now(self._loop)

    def expired(self) -> bool:
        return self._timeout.expired()

    def restart(self, seconds: float | None) -> None:
        """Expire this long from now, or never. Moving the deadline further away is cheap."""
        earlier, self._deadline = self._deadline, None if seconds is None else self.now() + seconds
        if seconds is None or self._deadline is None:
            return
        if not self._timer or earlier is None or self._deadline < earlier:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_later(seconds, self._check)

    def _check(self) -> None:
        self._timer = None
        if self._deadline is None or self.expired():
            return
        if (left := self._deadline - self.now()) > 0.001:
            self._timer = self._loop.call_later(left, self._check)
        else:
            self._timeout.reschedule(self._loop.time())
