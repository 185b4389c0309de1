"""The reading half of a `Stream`, for providers whose output arrives over a connection."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from uni_agent.errors import Fault, Kind

BUFFER_SIZE = 256 << 10


class OutputBuffer:
    """Output that waits for its reader. A cancelled `take` loses nothing, and a fault is raised after the last byte."""

    def __init__(self) -> None:
        self.ended = False
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self._fault: Fault | None = None
        self._filled = asyncio.Event()
        self._drained = asyncio.Event()

    @property
    def full(self) -> bool:
        return self._size >= BUFFER_SIZE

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


class BufferedStream:
    """Reads an iterator in a task of its own, since cancelling a read of the iterator itself could lose a chunk."""

    def __init__(self, output: AsyncIterator[bytes]) -> None:
        self._buffer = OutputBuffer()
        self._reader = asyncio.create_task(self._fill(output))

    async def _fill(self, output: AsyncIterator[bytes]) -> None:
        try:
            async for data in output:
                self._buffer.put(data)
                await self._buffer.room()
            self._buffer.end()
        except Fault as fault:
            self._buffer.end(fault)
        finally:  # an unexpected exception must not look like the normal end of the process
            self._buffer.end(Fault(Kind.SANDBOX_DIED, "the link to the sandbox failed"))

    async def read(self) -> bytes:
        return await self._buffer.take()

    async def close(self) -> None:
        self._buffer.end()
        self._reader.cancel()
