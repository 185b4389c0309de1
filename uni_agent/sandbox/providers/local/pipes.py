"""A Stream over two file descriptors."""

from __future__ import annotations

import asyncio
import os


class PipeStream:
    """Owns both descriptors, which must not block. It buffers nothing, so a slow reader holds the writer back."""

    def __init__(self, reader: int, writer: int) -> None:
        self._reader = reader
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._turn = asyncio.Lock()
        self._closed = False

    async def read(self) -> bytes:
        while not self._closed:
            try:
                return os.read(self._reader, 65536)
            except BlockingIOError:
                await self._bytes_or_end()
        return b""

    async def skip_first_byte(self) -> None:
        """Wait for the writer of a named pipe, which reads as ended until it has one."""
        await self._bytes_or_end()
        if not self._closed:
            os.read(self._reader, 1)

    async def _bytes_or_end(self) -> None:
        if self._closed:
            return
        self._readable = self._loop.create_future()
        self._loop.add_reader(self._reader, _wake, self._readable)
        try:
            await self._readable
        finally:
            if not self._closed:
                self._loop.remove_reader(self._reader)

    async def write(self, data: bytes) -> None:
        async with self._turn:
            rest = memoryview(data)
            while rest and not self._closed:
                try:
                    rest = rest[os.write(self._writer, rest) :]
                except BrokenPipeError:
                    return
                except BlockingIOError:
                    await self._room()

    async def _room(self) -> None:
        self._writable = self._loop.create_future()
        self._loop.add_writer(self._writer, _wake, self._writable)
        try:
            await self._writable
        finally:
            if not self._closed:
                self._loop.remove_writer(self._writer)

    async def close(self) -> None:
        self.abort()

    def abort(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._reader)
        self._loop.remove_writer(self._writer)
        os.close(self._reader)
        os.close(self._writer)
        _wake(self._readable)
        _wake(self._writable)


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)
