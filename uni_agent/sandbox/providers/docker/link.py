"""Processes in a container: over the daemon's socket where there is one, else through one client program each."""

from __future__ import annotations

import asyncio
import contextlib
import struct
from collections.abc import AsyncIterator
from subprocess import PIPE
from typing import Any

import orjson

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.provider import Stream
from uni_agent.sandbox.providers.docker.client import Client
from uni_agent.sandbox.providers.programs import end
from uni_agent.sandbox.providers.streams import PumpedStream

# An engine ends a stream in the same way whether the process ended or the link broke, so the process says which.
# `cat` keeps it open while a background job holds it: an engine would close it, and the job die at its next write.
ENDED = b"uni-agent-ended"
WRAPPER = f'cd -- "$1" 2>/dev/null; "$BASH" -c "$0" bash 2>/dev/null | cat || exit; echo {ENDED.decode()} >&2'
# With no such word, these are still the sandbox's doing: bash cannot run, or a signal other than SIGPIPE killed it.
OWN_DOING = {126, 127, *range(129, 193)} - {141}
API_TIMEOUT = 120
PIECE = 256 << 10


def _broken(reason: object) -> Fault:
    return Fault(Kind.SANDBOX_DIED, f"the link to the container broke: {reason}")


class _ExecStream(PumpedStream):
    def __init__(self, output: AsyncIterator[bytes], writer: asyncio.StreamWriter) -> None:
        super().__init__(output)
        self._writer = writer
        self._turn = asyncio.Lock()

    async def write(self, data: bytes) -> None:
        async with self._turn:
            with contextlib.suppress(OSError):  # the reader learns whether the process or the link ended
                for start in range(0, len(data), PIECE):
                    if self._writer.is_closing():
                        return
                    self._writer.write(data[start : start + PIECE])
                    await self._writer.drain()


class _ProgramStream(_ExecStream):
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        self._process = process
        super().__init__(self._output(), process.stdin)

    async def _output(self) -> AsyncIterator[bytes]:
        assert self._process.stdout and self._process.stderr
        while data := await self._process.stdout.read(65536):
            yield data
        said = await self._process.stderr.read()
        status = await self._process.wait()
        if ENDED not in said and status not in OWN_DOING:
            raise _broken(said.decode(errors="replace").strip()[-500:] or f"the client ended with status {status}")

    async def close(self) -> None:
        await super().close()
        self._writer.close()
        await asyncio.wait([self._pump])
        with contextlib.suppress(TimeoutError):  # it passes the end of input on, and mostly ends with the process
            await asyncio.wait_for(self._process.wait(), 0.5)
        await end(self._process)


class _SocketStream(_ExecStream):
    async def close(self) -> None:
        await super().close()
        if self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()
        else:
            self._writer.close()


class ProgramLink:
    """Works wherever the client does: over ssh and TLS, and with Podman's own program."""

    def __init__(self, client: Client, container: str) -> None:
        self._client = client
        self._container = container

    async def inspect(self) -> dict[str, Any]:
        answer = await self._client.ask("container", "inspect", self._container)
        if not answer.ok:
            raise Fault(Kind.SANDBOX_DIED, f"the container is gone: {answer.complaint}")
        found: dict[str, Any] = orjson.loads(answer.text)[0]
        return found

    async def execute(self, command: list[str]) -> Stream:
        words = ["exec", "--interactive", "--workdir", "/", self._container, *command]
        return _ProgramStream(await self._client.launch(*words, stdin=PIPE))


class SocketLink:
    """The Engine API. A process costs one connection here, not a client program."""

    def __init__(self, path: str, container: str) -> None:
        self._path = path
        self._container = container

    async def inspect(self) -> dict[str, Any]:
        return await self._call("GET", f"/containers/{self._container}/json")

    async def execute(self, command: list[str]) -> Stream:
        wanted = {"AttachStdin": True, "AttachStdout": True, "AttachStderr": True, "WorkingDir": "/", "Cmd": command}
        made = await self._call("POST", f"/containers/{self._container}/exec", wanted)
        head = f"POST /exec/{made['Id']}/start HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: tcp"
        reader, writer = await self._request(head, {"Detach": False, "Tty": False})
        return _SocketStream(self._output(reader, made["Id"]), writer)

    async def _output(self, reader: asyncio.StreamReader, exec_id: str) -> AsyncIterator[bytes]:
        said = b""
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                source, size = struct.unpack(">BxxxI", await reader.readexactly(8))
                data = await reader.readexactly(size)
                if source == 1:
                    yield data
                else:
                    said = said[-500:] + data
                    if ENDED in said:
                        return
        for pause in (0.02, 0.1, 0.5, 1, 3, 0):  # the daemon may learn of the exit a little after we do
            state = await self._call("GET", f"/exec/{exec_id}/json")
            if not state["Running"] and state["ExitCode"] in OWN_DOING:
                return
            await asyncio.sleep(pause)
        raise _broken(said.decode(errors="replace").strip() or "the daemon dropped a process's stream")

    async def _call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        reader, writer = await self._request(f"{method} {path} HTTP/1.0", body)  # 1.0: the answer is not chunked
        try:
            answer: dict[str, Any] = orjson.loads(await asyncio.wait_for(reader.read(), API_TIMEOUT))
        except (OSError, orjson.JSONDecodeError) as error:
            raise _broken(repr(error)) from None
        finally:
            writer.close()
        return answer

    async def _request(self, head: str, body: object) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """A connection on which the answer's headers have been read."""
        data = b"" if body is None else orjson.dumps(body)
        head += f"\r\nHost: docker\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        with contextlib.ExitStack() as on_failure:
            try:
                async with asyncio.timeout(API_TIMEOUT):
                    reader, writer = await asyncio.open_unix_connection(self._path)
                    on_failure.callback(writer.close)
                    writer.write(head.encode() + data)
                    status = (await reader.readuntil(b"\r\n\r\n"))[9:12]
                    if status not in (b"101", b"200", b"201"):
                        reason = (await reader.read(500)).decode(errors="replace").strip()
                        raise Fault(Kind.SANDBOX_DIED, f"the container is gone or has stopped: {reason}")
            except (OSError, asyncio.IncompleteReadError) as error:
                raise _broken(repr(error)) from None
            on_failure.pop_all()
        return reader, writer
