"""The host's end of the helper's stream: each connection in it becomes a transport for an HTTP server."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from uni_agent.sandbox.provider import Stream
from uni_agent.sandbox.tunnel.helper import ACK, CHUNK, CLOSE, DATA, HEADER, MAX_CONNECTIONS, OPEN, READY, WINDOW

BACKLOG = 1 << 20  # a helper that leaves this many frames unread is broken


class Mux:
    """What comes from the sandbox is not trusted: a frame that breaks the rules ends the stream."""

    def __init__(self, stream: Stream, serve: Callable[[], asyncio.Protocol]) -> None:
        self._stream = stream
        self._serve = serve
        self._received = bytearray()
        self._unsent: list[bytes] = []
        self._has_unsent = asyncio.Event()
        self.connections: dict[int, Connection] = {}

    async def ready(self) -> int | None:
        """The port that the helper listens on, or None if it did not start."""
        frame = await self._next()
        return frame[1] if frame and frame[0] == READY else None

    async def run(self) -> None:
        """Serve until the stream ends."""
        writer = asyncio.create_task(self._write())
        try:
            while (frame := await self._next()) and self._dispatch(*frame) and len(self._unsent) < BACKLOG:
                pass
        finally:
            for connection in list(self.connections.values()):
                connection.close()
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)  # the reader meets a broken link too

    def send(self, kind: int, number: int, data: bytes = b"") -> None:
        self._unsent += HEADER.pack(kind, number, len(data)), data
        self._has_unsent.set()

    async def _write(self) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            data, self._unsent = b"".join(self._unsent), []
            await self._stream.write(data)

    async def _next(self) -> tuple[int, int, bytes] | None:
        while True:
            if len(self._received) >= HEADER.size:
                kind, number, size = HEADER.unpack_from(self._received)
                if kind > CLOSE or size > CHUNK:
                    return None
                if len(self._received) >= (end := HEADER.size + size):
                    data = bytes(self._received[HEADER.size : end])
                    del self._received[:end]
                    return kind, number, data
            await asyncio.sleep(0)  # a stream that always has more must not starve the other rollouts
            if not (chunk := await self._stream.read()):
                return None
            self._received += chunk

    def _dispatch(self, kind: int, number: int, data: bytes) -> bool:
        connection = self.connections.get(number)
        if kind == OPEN:
            if connection or len(self.connections) >= MAX_CONNECTIONS:
                return False
            self.connections[number] = Connection(self, number, self._serve())
        elif connection and kind == DATA:
            return connection.received(data)
        elif connection and kind == ACK:
            connection.acknowledged()
        elif connection:
            connection.close()
        return True


class Connection(asyncio.Transport):
    """Each direction has its own window, so a client that stops reading holds back only its own reply."""

    def __init__(self, mux: Mux, number: int, protocol: asyncio.Protocol) -> None:
        super().__init__()
        self._mux = mux
        self._number = number
        self._protocol = protocol
        self._closed = False
        self._reading = True
        self._writing = True
        self._held: list[bytes] = []
        self._under_way = 0
        protocol.connection_made(self)

    def received(self, data: bytes) -> bool:
        self._held.append(data)
        self._deliver()
        return len(self._held) <= WINDOW

    def _deliver(self) -> None:
        while self._held and self._reading and not self._closed:
            self._mux.send(ACK, self._number)
            self._protocol.data_received(self._held.pop(0))

    def pause_reading(self) -> None:
        self._reading = False

    def resume_reading(self) -> None:
        self._reading = True
        asyncio.get_running_loop().call_soon(self._deliver)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._closed:
            return
        for start in range(0, len(data), CHUNK):
            self._mux.send(DATA, self._number, bytes(data[start : start + CHUNK]))
            self._under_way += 1
        if self._writing and self._under_way >= WINDOW:
            self._writing = False
            self._protocol.pause_writing()

    def acknowledged(self) -> None:
        self._under_way -= 1
        if not self._writing and self._under_way < WINDOW:
            self._writing = True
            self._protocol.resume_writing()

    def is_closing(self) -> bool:
        return self._closed

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            del self._mux.connections[self._number]
            self._mux.send(CLOSE, self._number)
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    def abort(self) -> None:
        self.close()
