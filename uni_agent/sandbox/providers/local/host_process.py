"""A program on the host that serves one local sandbox: bubblewrap or slirp4netns."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from uni_agent.errors import Fault, Kind
from uni_agent.timeouts import Timeout

START_TIMEOUT = 300
STOP_TIMEOUT = 10
FIRST_FILE = 4  # the descriptor of the first of `files`
DEFAULT_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP)


class HostProcess:
    """Its descriptors 0 to 3 are one socket to us, and it must end when that closes. It needs no thread to wait."""

    def __init__(self, command: list[str], on_exit: Callable[[], None], files: Sequence[Path] = ()) -> None:
        """`files` are opened for writing, and inherited."""
        self._loop, self._on_exit = asyncio.get_running_loop(), on_exit
        self._ended = asyncio.Event()
        self._status: int | None = None
        self._link, theirs = socket.socketpair()
        self._link.setblocking(False)
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
        actions += [(os.POSIX_SPAWN_DUP2, 0, fd) for fd in range(1, FIRST_FILE)]
        actions += [(os.POSIX_SPAWN_OPEN, fd, path, os.O_WRONLY, 0) for fd, path in enumerate(files, FIRST_FILE)]
        try:
            with theirs:  # On this thread, not in a pool: bubblewrap's --die-with-parent follows the thread.
                self._pid = os.posix_spawn(
                    command[0], command, {}, file_actions=actions, setsid=True, setsigmask=(), setsigdef=DEFAULT_SIGNALS
                )
            self._pidfd = os.pidfd_open(self._pid)
        except OSError as error:
            self._link.close()
            raise Fault(Kind.SANDBOX_START, f"cannot start {command[0]}: {error}") from None
        self._loop.add_reader(self._pidfd, self.poll)

    def poll(self) -> int | None:
        """Its exit status, negative for a signal, or None while it runs."""
        if self._status is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # the host program reaps all children, so the status is lost
                pid, status = self._pid, signal.SIGKILL
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
                self._loop.remove_reader(self._pidfd)
                os.close(self._pidfd)
                self._ended.set()
                self._on_exit()
        return self._status

    def child(self) -> int:
        """The id of its only child. bubblewrap's --info-fd would leave the child hanging if we died at that moment."""
        return int(Path(f"/proc/{self._pid}/task/{self._pid}/children").read_text() or 0)

    async def read_until(self, is_ready: Callable[[str], object]) -> str:
        """Its output, up to the point where it is ready, ends, or has taken too long."""
        output = ""
        with contextlib.suppress(TimeoutError, ConnectionError):
            async with Timeout(START_TIMEOUT):
                while not is_ready(output) and (data := await self._loop.sock_recv(self._link, 4096)):
                    output += data.decode(errors="replace")
        return output

    async def send(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._link, data)

    async def wait(self) -> None:
        """Wait a while for it to end."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STOP_TIMEOUT):
                await self._ended.wait()

    async def stop(self) -> None:
        self._link.close()
        await self.wait()
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)
            await self._ended.wait()
