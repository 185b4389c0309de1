"""The concurrency limit."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
from collections.abc import AsyncIterator


class Slots:
    """A semaphore that serves the lowest rank first, also among callers that arrive in the same turn of the loop."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._order = itertools.count()

    @contextlib.asynccontextmanager
    async def take(self, rank: float) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        heapq.heappush(self._waiting, (rank, next(self._order), turn := loop.create_future()))
        loop.call_soon(self._serve)
        try:
            await turn
            yield
        finally:
            if turn.done() and not turn.cancelled():
                self._free += 1
                self._serve()

    def _serve(self) -> None:
        while self._free and self._waiting:
            if not (turn := heapq.heappop(self._waiting)[2]).done():
                self._free -= 1
                turn.set_result(None)
