"""A bash in the sandbox that runs the scripts we send it, and the frames that it sends back amid their output.

Scripts travel over standard input, so they have no limit of size and never show in a process list.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

from uni_agent.sandbox.provider import Stream
from uni_agent.sandbox.quoting import encode
from uni_agent.timeouts import Timeout

LOOP = (
    'echo "uni-agent-ready $$"; '
    'while IFS= read -r __ua_n && LC_ALL=C IFS= read -r -N "$__ua_n" __ua_script; do eval "$__ua_script"; done'
)
MAX_FRAME = 4 << 20
FLOOD = 16 << 20  # past this many bytes at a stretch, reading slows down so that other rollouts get their turn


class Channel:
    """Output is plain bytes with frames in between. A frame is a random marker, a payload and a NUL."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.pid = 0  # of the channel's bash, as the sandbox sees it
        self._nonce = os.urandom(8).hex()
        self._marker = b"\x1e" + self._nonce.encode()
        self._pending = b""

    async def wait_ready(self) -> bool:
        """Wait for LOOP to announce itself. False if it ended first."""
        seen = b""
        while chunk := await self.stream.read():
            seen = seen[-256:] + chunk
            pid, newline, _ = seen.partition(b"uni-agent-ready ")[2].partition(b"\n")
            if newline and pid.isdigit():
                self.pid = int(pid)
                return True
        return False

    async def acknowledges(self, timeout: float) -> bool:
        """Wait for the frame that a script sends before all else. False if the channel's bash never began it."""
        try:
            async with Timeout(timeout):
                return await self.until_frame(lambda _: None) is not None
        except TimeoutError:
            return False

    async def send(self, script: str) -> None:
        data = encode(script)
        await self.stream.write(b"%d\n%b" % (len(data), data))

    def frame(self, template: str, *words: str) -> str:
        """The command that sends a frame, as `printf template words`. Its own text does not hold the marker."""
        return f"\\builtin printf '\\036%s{template}\\0' {self._nonce} {' '.join(words)}"

    async def next(self) -> tuple[bytes, bytes | None] | None:
        """Some output, and the payload of a frame if one follows it. None at the end of the stream."""
        while True:
            if parts := self._split():
                return parts
            chunk = await self.stream.read()
            if not chunk:
                rest, self._pending = self._pending, b""
                return (rest, None) if rest and not rest.startswith(self._marker) else None
            self._pending += chunk

    async def until_frame(self, sink: Callable[[bytes], None]) -> bytes | None:
        """Pass output to `sink` up to the next frame, and return its payload. None at the end of the stream."""
        total = 0
        while parts := await self.next():
            output, payload = parts
            sink(output)
            if payload is not None:
                return payload
            total += len(output)
            await asyncio.sleep(len(output) / (64 << 20) if total > FLOOD else 0)
        return None

    def _split(self) -> tuple[bytes, bytes | None] | None:
        data = self._pending
        start = data.find(self._marker)
        if start >= 0:
            end = data.find(b"\0", start)
            if end < 0 and len(data) - start > MAX_FRAME:
                end = len(data)
            if end >= 0:
                self._pending = data[end + 1 :]
                return data[:start], data[start + len(self._marker) : end]
        else:  # hold back only what may turn out to be the start of a marker
            start = data.rfind(b"\x1e", -len(self._marker))
            if start < 0 or not self._marker.startswith(data[start:]):
                start = len(data)
        self._pending = data[start:]
        return (data[:start], None) if start else None
