"""The life of one bubblewrap sandbox."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import os
import signal
import socket
import weakref
from pathlib import Path

from uni_agent.errors import BadInput, Fault, Kind, as_fault
from uni_agent.sandbox.provider import Provider, ProviderConfig, SandboxSpec, Stream
from uni_agent.sandbox.providers.local import bwrap
from uni_agent.sandbox.providers.local.images import find_image, image_folder
from uni_agent.sandbox.providers.local.pipes import PipeStream
from uni_agent.sandbox.providers.local.scratch import Scratch, remove_abandoned, scratch_root
from uni_agent.sandbox.quoting import encode, quote
from uni_agent.sandbox.sharing import shared

START_TIMEOUT = 300
FULL_DISK = 1 << 20  # with less room than this, a test may have failed for that reason alone
STARTS_AT_ONCE = 4 * (os.cpu_count() or 1)  # were all to start together, none would reach the model before the last


class LocalProvider(Provider):
    grading_network = False

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._scratch: Scratch | None = None
        self._folder: Path | None = None
        self._pid = 0  # of bubblewrap, which ends when the sandbox's process 1 has
        self._init: socket.socket | None = None  # to process 1, which ends when this closes
        self._ended = asyncio.Event()
        self._numbers = itertools.count()
        self._streams: weakref.WeakSet[PipeStream] = weakref.WeakSet()

    @classmethod
    def validate(cls, spec: SandboxSpec) -> None:
        if spec.image:
            image_folder(spec.image)
        elif spec.build:
            raise BadInput("the local provider cannot build a Dockerfile. Use --set sandbox.provider=docker.")

    @classmethod
    async def preflight(cls, spec: SandboxSpec) -> None:
        trial = cls(dataclasses.replace(spec, image=None, kits=None))
        try:
            await trial.start()
        except (Fault, OSError) as error:
            fix = "" if isinstance(error, Fault) else ". Set UNI_AGENT_SANDBOX_DIR to a folder that you can write."
            raise BadInput(f"the local provider cannot isolate on this machine: {error}{fix}") from None
        finally:
            await trial.stop()

    @classmethod
    async def clean(cls, label: str | None, options: ProviderConfig) -> int:
        return await asyncio.to_thread(remove_abandoned, label)

    @classmethod
    async def clean_owner(cls, owner: str, label: str, options: ProviderConfig) -> int:
        return await cls.clean(label, options)  # which spares the folders that a living process has locked

    async def start(self) -> None:
        async with shared("local starts", lambda: asyncio.Semaphore(STARTS_AT_ONCE)):
            await self._start()

    async def _start(self) -> None:
        image = find_image(self.spec.image)
        self.known_folder = None if image.rootfs else image.workdir
        self._scratch = Scratch.acquire(self.spec.label)
        self._folder = self._scratch.new_folder()
        command = bwrap.command_line(self.spec, image, self._scratch, self._folder)
        self._init, theirs = socket.socketpair()
        with theirs:
            self._launch(command, theirs.fileno())
        self._init.setblocking(False)
        loop, said = asyncio.get_running_loop(), b""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT):
                while not said.endswith(b"ready\n") and (chunk := await loop.sock_recv(self._init, 4096)):
                    said += chunk
        if not said.endswith(b"ready\n"):
            stderr = said.decode(errors="replace").strip() or "bubblewrap did not answer"
            self._check_disk()
            kind = Kind.SETUP_FAILED if "execvp" in stderr else Kind.SANDBOX_START
            raise Fault(kind, f"{stderr}. {bwrap.explain(stderr)}")

    def _launch(self, command: list[str], link: int) -> None:
        try:
            # On this thread, not in a pool: --die-with-parent follows the thread.
            self._pid = os.posix_spawn(
                command[0],
                command,
                {},
                file_actions=[(os.POSIX_SPAWN_DUP2, link, fd) for fd in (0, 1, 2)],
                setsid=True,
                setsigmask=(),
                setsigdef=(signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP),
            )
            exit_watch = os.pidfd_open(self._pid)
        except OSError as error:
            self._ended.set()
            raise Fault(Kind.SANDBOX_START, f"cannot start {command[0]}: {error}") from None
        asyncio.get_running_loop().add_reader(exit_watch, self._on_exit, exit_watch)

    def _on_exit(self, exit_watch: int) -> None:
        asyncio.get_running_loop().remove_reader(exit_watch)
        os.close(exit_watch)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)
        self._ended.set()
        for stream in self._streams:
            stream.abort()

    async def spawn(self, script: str) -> Stream:
        self._check_alive()
        assert self._init
        number = next(self._numbers)
        pipe = f"{self._folder}/pipes/{number}"
        with contextlib.ExitStack() as afterwards:
            try:
                for name in (f"{pipe}.in", f"{pipe}.out"):
                    os.mkfifo(name, 0o600)
                    afterwards.callback(os.unlink, name)
                # A named pipe opens for writing only while it has a reader, so we stand in for the process.
                afterwards.callback(os.close, os.open(f"{pipe}.in", os.O_RDONLY | os.O_NONBLOCK))
                stream = PipeStream(
                    os.open(f"{pipe}.out", os.O_RDONLY | os.O_NONBLOCK),
                    os.open(f"{pipe}.in", os.O_WRONLY | os.O_NONBLOCK),
                )
                self._streams.add(stream)
                request = encode(f"{number} {quote('echo; ' + script)}\n")
                await asyncio.get_running_loop().sock_sendall(self._init, request)
            except OSError as error:
                if (fault := as_fault(error)).kind is Kind.DISK_FULL:
                    raise fault from None
                raise Fault(Kind.SANDBOX_DIED, f"cannot start a process in the sandbox: {error}") from None
            await stream.skip_first_byte()
        return stream

    async def check(self) -> None:
        self._check_alive()
        self._check_disk()

    def _check_alive(self) -> None:
        if self._ended.is_set() or not self._init:
            raise Fault(Kind.SANDBOX_DIED, "the sandbox was killed from outside")

    def _check_disk(self) -> None:
        disk = os.statvfs(self._folder or "/")
        if disk.f_blocks and (disk.f_bavail * disk.f_frsize < FULL_DISK or (disk.f_files and not disk.f_favail)):
            raise Fault(Kind.DISK_FULL, f"the disk that holds the sandboxes, {scratch_root()}, is full")

    async def share_kit(self, name: str) -> bool:
        return self.spec.kits is not None

    async def stop(self) -> None:
        if self._init:
            self._init.close()
            self._init = None
        if self._pid:
            try:
                await asyncio.wait_for(self._ended.wait(), 10)
            except TimeoutError:
                os.kill(self._pid, signal.SIGKILL)
                await self._ended.wait()
        if scratch := self._scratch:
            self._scratch = None
            await scratch.release(self._folder)
