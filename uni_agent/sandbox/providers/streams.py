"""Helpers for providers that talk to something else: a stream that a task fills, and work shared between sandboxes."""

from __future__ import annotations

import asyncio
import contextlib
import random
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from typing import Any, TypeVar

from uni_agent.errors import Fault, Kind

T = TypeVar("T")
BUFFER = 256 << 10


class Inbox:
    """Output on its way to a reader. Taking from it is cancel-safe, and an end or a fault comes after the last byte."""

    def __init__(self) -> None:
        self.ended = False
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self._fault: Fault | None = None
        self._filled = asyncio.Event()
        self._drained = asyncio.Event()

    @property
    def full(self) -> bool:
        return self._size >= BUFFER

    def put(self, data: bytes) -> None:
        if data and not self.ended:
            self._chunks.append(data)
            self._size += len(data)
            self._filled.set()

    def end(self, fault: Fault | None = None) -> None:
        if not self.ended:
            self.ended, self._fault = True, fault
            self._filled.set()

    async def room(self) -> None:
        while self.full:
            self._drained.clear()
            await self._drained.wait()

    async def take(self) -> bytes:
        while not self._chunks:
            if self._fault:
                raise Fault(self._fault.kind, self._fault.message)
            if self.ended:
                return b""
            self._filled.clear()
            await self._filled.wait()
        data = self._chunks.popleft()
        self._size -= len(data)
        self._drained.set()
        return data


class PumpedStream:
    """The reading half of a Stream, over an iterator that must not be cancelled between two chunks."""

    def __init__(self, output: AsyncIterator[bytes]) -> None:
        self._inbox = Inbox()
        self._pump = asyncio.create_task(self._fill(output))

    async def _fill(self, output: AsyncIterator[bytes]) -> None:
        try:
            async for data in output:
                self._inbox.put(data)
                await self._inbox.room()
            self._inbox.end()
        except Fault as fault:
            self._inbox.end(fault)
        finally:  # an end that nothing explains must not pass for the process's own
            self._inbox.end(Fault(Kind.SANDBOX_DIED, "the link to the sandbox failed"))

    async def read(self) -> bytes:
        return await self._inbox.take()

    async def close(self) -> None:
        self._inbox.end()
        self._pump.cancel()


_shared: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """One object for all the sandboxes of this event loop."""
    objects = _shared.setdefault(asyncio.get_running_loop(), {})
    if key not in objects:
        objects[key] = make()
    found: T = objects[key]
    return found


async def once(key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
    """The result of `work`, which runs for one caller at a time until it has succeeded."""
    results: list[T] = shared((key, "result"), list)
    async with shared((key, "turn"), asyncio.Lock):
        if not results:
            results.append(await work())
    return results[0]


async def settled(task: asyncio.Future[T] | None, patience: float) -> None:
    """Wait for a request that makes a sandbox. Were it dropped, one might appear later with nobody to stop it."""
    if task:
        with contextlib.suppress(Fault, TimeoutError):
            await asyncio.wait_for(task, patience)


def pauses(longest: float = 30) -> Iterator[float]:
    """Seconds to wait between tries, without end."""
    pause = 0.25
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, longest)
