"""The two ways to run processes in a container: through the daemon's socket, or through one client process each."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from subprocess import PIPE
from typing import TYPE_CHECKING, Any

import aiohttp
import orjson

from uni_agent.errors import Fault, Kind
from uni_agent.retries import retry
from uni_agent.sandbox.provider import Stream
from uni_agent.sandbox.providers.docker.client import Client
from uni_agent.sandbox.providers.programs import terminate
from uni_agent.sandbox.providers.streams import BufferedStream

if TYPE_CHECKING:
    import aiodocker.execs
    import aiodocker.stream

# An engine ends a stream in the same way whether the process ended or the connection broke, so the process prints a
# marker when it ends. `cat` keeps the stream open for background jobs, which would otherwise die at their next write.
ENDED = b"uni-agent-ended"
WRAPPER = f'cd -- "$1" 2>/dev/null; "$BASH" -c "$0" bash 2>/dev/null | cat || exit; echo {ENDED.decode()} >&2'
# Without the marker, these statuses still come from the process: bash cannot run, or a signal (not SIGPIPE) killed it.
PROCESS_STATUSES = {126, 127, *range(129, 193)} - {141}
API_TIMEOUT = 120
CHUNK_SIZE = 256 << 10


def _broken(reason: object) -> Fault:
    return Fault(Kind.SANDBOX_DIED, f"the link to the container broke: {reason}")


class _ExecStream(BufferedStream):
    def __init__(self, output: AsyncIterator[bytes], send: Callable[[bytes], Awaitable[None]]) -> None:
        super().__init__(output)
        self._send = send
        self._writing = asyncio.Lock()

    async def write(self, data: bytes) -> None:
        async with self._writing:
            # The reader finds out whether the process or the link ended. aiodocker asserts that it is connected.
            with contextlib.suppress(OSError, RuntimeError, AssertionError):
                for start in range(0, len(data), CHUNK_SIZE):
                    if not self._buffer.ended:
                        await self._send(data[start : start + CHUNK_SIZE])


class _ProgramStream(_ExecStream):
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        self._process, self._stdin = process, process.stdin
        super().__init__(self._output(), self._input)

    async def _input(self, data: bytes) -> None:
        self._stdin.write(data)
        await self._stdin.drain()

    async def _output(self) -> AsyncIterator[bytes]:
        assert self._process.stdout and self._process.stderr
        while data := await self._process.stdout.read(65536):
            yield data
        stderr = await self._process.stderr.read()
        status = await self._process.wait()
        if ENDED not in stderr and status not in PROCESS_STATUSES:
            raise _broken(stderr.decode(errors="replace").strip()[-500:] or f"the client ended with status {status}")

    async def close(self) -> None:
        await super().close()
        self._stdin.close()
        await asyncio.wait([self._reader])
        with contextlib.suppress(TimeoutError):  # it passes the end of input on, and mostly ends with the process
            async with asyncio.timeout(0.5):
                await self._process.wait()
        await terminate(self._process)


class _SocketStream(_ExecStream):
    def __init__(self, process: aiodocker.execs.Exec, stream: aiodocker.stream.Stream) -> None:
        self._process, self._stream = process, stream
        super().__init__(self._output(), stream.write_in)

    async def _output(self) -> AsyncIterator[bytes]:
        stderr = b""
        with contextlib.suppress(OSError, aiohttp.ClientError):
            while message := await self._stream.read_out():
                if message.stream == 1:
                    yield message.data
                elif ENDED in (stderr := stderr[-500:] + message.data):
                    return

        async def confirm_exit() -> None:
            with _api_faults():
                state = await self._process.inspect()
            if state["Running"] or state["ExitCode"] not in PROCESS_STATUSES:
                raise _broken(stderr.decode(errors="replace").strip() or "the daemon dropped a process's stream")

        await retry(confirm_exit, tries=8, first=0.03)  # the daemon may learn of the exit a little after we do

    async def close(self) -> None:
        await super().close()
        with contextlib.suppress(OSError, AssertionError):
            await self._stream.close()


class ProgramTransport:
    """Works wherever the client does: over ssh and TLS, and with Podman's own program."""

    def __init__(self, client: Client, container: str) -> None:
        self._client = client
        self._container = container

    async def inspect(self) -> dict[str, Any]:
        answer = await self._client.run("container", "inspect", self._container)
        if not answer.ok:
            raise Fault(Kind.SANDBOX_DIED, f"the container is gone: {answer.stderr}")
        found: dict[str, Any] = orjson.loads(answer.text)[0]
        return found

    async def execute(self, command: list[str]) -> Stream:
        words = ["exec", "--interactive", "--workdir", "/", self._container, *command]
        return _ProgramStream(await self._client.launch(*words, stdin=PIPE))

    async def close(self) -> None:
        """There is no connection to close."""


class SocketTransport:
    """The Engine API. A process costs one connection here, not a client process."""

    def __init__(self, path: str, container: str) -> None:
        import aiodocker

        self._connector = aiohttp.UnixConnector(path, limit=0, force_close=True)
        self._docker = aiodocker.Docker("unix://localhost", self._connector, timeout=aiohttp.ClientTimeout(API_TIMEOUT))
        self._container = self._docker.containers.container(container)

    async def inspect(self) -> dict[str, Any]:
        with _api_faults():
            return await self._container.show()

    async def execute(self, command: list[str]) -> Stream:
        with _api_faults():
            process = await self._container.exec(command, stdin=True, workdir="/")
            async with asyncio.timeout(API_TIMEOUT):
                return _SocketStream(process, await process.start().__aenter__())

    async def close(self) -> None:
        await self._docker.close()
        await self._connector.close()


@contextlib.contextmanager
def _api_faults() -> Iterator[None]:
    from aiodocker import DockerError

    try:
        yield
    except DockerError as error:
        if error.status == 900:  # aiodocker's status for a daemon that it cannot reach
            raise _broken(error.message) from None
        raise Fault(Kind.SANDBOX_DIED, f"the container is gone or has stopped: {error.message[:500]}") from None
    except (OSError, aiohttp.ClientError, ValueError, RuntimeError) as error:  # the last is raised after `close`
        raise _broken(repr(error)) from None
