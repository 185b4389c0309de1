"""The `Sandbox` that tasks, tools and agents use to run commands and to read and write files, on any provider."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Coroutine, Mapping
from typing import Any, Final, Literal, Self

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.retries import backoff
from uni_agent.sandbox.channel import LOOP, Channel
from uni_agent.sandbox.output import HeadTail
from uni_agent.sandbox.process import BY_SIGNAL, KILLED, TAG, ExecResult, Process, kill_script, wrap
from uni_agent.sandbox.provider import SandboxSpec, load_provider
from uni_agent.sandbox.quoting import exports, quote
from uni_agent.timeouts import Timeout

OUTPUT_LIMIT = 16 << 20
FILE_LIMIT = 256 << 20
FILE_TIMEOUT = 600
SPAWN_TIMEOUT = 300


class FileError(Exception):
    """A file in a living sandbox cannot be read or written."""

    def __init__(self, message: str, problem: Literal["missing", "folder", "other"] = "other") -> None:
        super().__init__(message)
        self.problem = problem


class Sandbox:
    """Use as `async with Sandbox(spec) as sandbox`. It is stopped when the block ends, also by an exception."""

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec
        self.provider = load_provider(spec.provider)(spec)
        # A task sets these in `prepare`; they hold for every later command.
        self.workdir: str | None = None
        self.env: dict[str, str] = {}
        self.user: str | None = None
        self.activate = ""  # bash that an agent's shell runs after ~/.bashrc
        self.killed_commands = 0  # those that a signal ended, from within or from outside; our timeouts do not count
        self._has_run_bash = False
        self._channels: set[Channel] = set()
        self._idle: dict[str, Channel] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        try:
            await self.provider.start()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    async def stop(self) -> None:
        """Stop the sandbox. A cancellation waits until that is done."""
        stopping = asyncio.ensure_future(self._stop())
        cancelled = False
        while not stopping.done():
            try:
                await asyncio.wait([stopping])
            except asyncio.CancelledError:
                cancelled = True
        if cancelled:
            raise asyncio.CancelledError
        with contextlib.suppress(Fault):  # the result is still valid; the lifetime or `clean` will remove the sandbox
            stopping.result()

    async def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        try:
            await self.provider.stop()
        finally:
            for channel in list(self._channels):
                await self.close_channel(channel)

    def prelude(self, cwd: str | None = None, env: Mapping[str, str] | None = None) -> str:
        """Bash that enters the task's folder and environment. A folder that is gone leaves the command in `/`."""
        folder = cwd or self.workdir
        enter = f"cd -- {quote(folder)} 2>/dev/null || cd /; " if folder else ""
        return enter + exports({**self.env, **(env or {})})

    def agent_prelude(self) -> str:
        """Bash that gives an agent what a person's terminal would have: images set up their Python in ~/.bashrc."""
        rc = f"PS1='$ '; [ -r ~/.bashrc ] && . ~/.bashrc\n{self.activate}\n"
        return f"{{ {rc}}} </dev/null >/dev/null 2>&1; set +eu; {self.prelude()}"

    async def open_channel(self, user: str | None = None) -> Channel:
        """Start a new bash. After `exec PROGRAM`, its stream is that program's. `user=""` is the image's user."""
        user = self._user(user)
        for failures in range(1, 5):
            channel = None
            try:
                async with Timeout(SPAWN_TIMEOUT):
                    channel = Channel(await self.provider.spawn(LOOP))
                    self._channels.add(channel)
                    if await channel.wait_ready():
                        self._has_run_bash = True
                        if not user or await _switch_user(channel, user):
                            return channel
            except TimeoutError:
                await self.provider.check()
                if channel and self._has_run_bash and self.provider.is_self_hosted:
                    raise Wrecked("sandbox_wrecked", f"a new bash did not answer in {SPAWN_TIMEOUT} s") from None
                raise Fault(
                    Kind.SANDBOX_DIED, f"the sandbox did not start a process within {SPAWN_TIMEOUT} s"
                ) from None
            await self.close_channel(channel)
            await asyncio.sleep(backoff(failures, first=0.15))
            await self.provider.check()
            if self._has_run_bash and "too_many_processes" in self.provider.limits_reached():  # bash has retried
                raise Wrecked("too_many_processes", "the sandbox is at its limit of processes (sandbox_kwargs.pids)")
        if not self._has_run_bash:  # so no agent or patch can be the cause
            raise Fault(Kind.SANDBOX_START, "bash does not start in the new sandbox")
        raise Wrecked("sandbox_wrecked", f"bash does not start in the sandbox{f' as user {user}' if user else ''}")

    async def close_channel(self, channel: Channel) -> None:
        self._channels.discard(channel)
        with contextlib.suppress(Fault):
            await channel.stream.close()

    def retire(self, channel: Channel) -> None:
        """Drop the channel's output from now on. Closing it would kill a background job at its next write."""
        self._in_background(self._drain(channel))

    async def _drain(self, channel: Channel) -> None:
        with contextlib.suppress(Fault):
            await channel.send("exit")
            while await channel.until_frame(lambda _: None) is not None:
                pass
        await self.close_channel(channel)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _user(self, user: str | None) -> str:
        return (self.user or "") if user is None else user

    @contextlib.asynccontextmanager
    async def start_process(
        self,
        command: str,
        *,
        stdin: bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        split_stderr: bool = False,
        tidy: bool = False,
    ) -> AsyncIterator[Process]:
        """Run bash text, and read its output as it comes. Leaving before its end kills it and all that it started.

        With `split_stderr` the command has not ended while a background job holds its standard error.
        `tidy` promises that it leaves no background job, so its channel can serve the next command.
        """
        user = self._user(user)
        tag = os.urandom(6).hex()
        prelude = self.prelude(cwd, {**(env or {}), TAG: tag})

        async def begin(channel: Channel, first: str = "") -> None:
            await channel.send(first + wrap(channel, prelude, command, len(stdin), split_stderr))
            if stdin:
                self._in_background(_feed(channel, stdin))

        idle = self._idle.pop(user, None)
        process = Process(idle or await self.open_channel(user), tag)
        try:
            await begin(process.channel, f"{idle.frame('')}; " if idle else "")
            if idle and not await idle.acknowledges(SPAWN_TIMEOUT):  # the agent has killed it, and nothing has run
                await self.close_channel(idle)
                process = Process(await self.open_channel(user), tag)
                await begin(process.channel)
            yield process
        finally:
            if process.status is None and not tidy:
                await self.kill(process)
            if tidy and process.status is not None and not process.lost and user not in self._idle:
                self._idle[user] = process.channel
            else:
                self.retire(process.channel)
        self.killed_commands += process.status in BY_SIGNAL
        if process.lost:
            await self.check()

    async def exec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        limit: int = OUTPUT_LIMIT,
        stdin: bytes = b"",
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        split_stderr: bool = False,
        tidy: bool = False,
    ) -> ExecResult:
        """Run bash text to its end, keeping the head and tail of output past `limit`. See `start_process`."""
        output = HeadTail(limit)
        async with self.start_process(
            command, stdin=stdin, cwd=cwd, env=env, user=user, split_stderr=split_stderr, tidy=tidy
        ) as process:
            with contextlib.suppress(TimeoutError):
                async with Timeout(timeout):
                    await process.drain(output.add)
            if process.status is None and tidy:
                await self.kill(process)
        status = KILLED if process.status is None else process.status
        return ExecResult(status, output.value(), process.stderr, process.status is None, output.cut)

    async def kill(self, process: Process) -> None:
        """Kill a command and all that it started, daemons included. Works after its end too."""
        with contextlib.suppress(Fault, Wrecked):  # the next use of the sandbox raises it again
            await self.control(kill_script(process.channel.pid, tag=process.tag))

    async def control(self, script: str) -> None:
        """Run a script of ours as the image's user, and give up on it after a while."""
        async with self.start_process(script, user="", tidy=True) as process:
            with contextlib.suppress(TimeoutError):
                async with Timeout(30):
                    await process.drain(lambda _: None)

    async def check(self) -> None:
        """Raise a Fault if the sandbox is dead. It starts a process first, which a sandbox that is dying cannot do."""
        await self.close_channel(await self.open_channel(""))
        await self.provider.check()

    async def read_file(self, path: str, *, limit: int = FILE_LIMIT, user: str | None = None) -> bytes:
        """Return a file's bytes. Raises FileError if it cannot be read, or is larger than `limit`."""
        script = f"""p={quote(path)}
        if [ -f "$p" ]; then head -c {limit + 1} <"$p"
        elif [ -d "$p" ]; then echo "it is a folder" >&2; exit 21
        elif [ -e "$p" ]; then echo "it is not a regular file" >&2; exit 1
        else echo "no such file" >&2; exit 20; fi"""
        done = await self.exec(script, limit=limit, timeout=FILE_TIMEOUT, user=user, split_stderr=True, tidy=True)
        if done.cut:
            raise FileError(f"cannot read {path}: it is larger than {limit} bytes")
        if not done.ok:
            problem: Final = "missing" if done.status == 20 else "folder" if done.status == 21 else "other"
            raise FileError(f"cannot read {path}: {_reason(done)}", problem)
        return done.output

    async def write_file(self, path: str, data: bytes, *, user: str | None = None) -> None:
        """Write in place, so that mode, owner and links stay. Missing folders are made."""
        script = f"""p={quote(path)}
        if [ -e "$p" ] && [ ! -f "$p" ]; then echo "it is not a regular file"; exit 1; fi
        if [[ $p == ?*/* && ! -d ${{p%/*}} ]]; then mkdir -p -- "${{p%/*}}" || exit; fi
        cat >"$p" """
        done = await self.exec(script, stdin=data, timeout=FILE_TIMEOUT, user=user, tidy=True)
        if not done.ok:
            raise FileError(f"cannot write {path}: {_reason(done)}")


async def _feed(channel: Channel, data: bytes) -> None:
    with contextlib.suppress(Fault):  # reading the output raises it too
        await channel.stream.write(data)


async def _switch_user(channel: Channel, user: str) -> bool:
    await channel.send(f"""u={quote(user)}; loop={quote(LOOP)}
    home=$(getent passwd "$u" | cut -d: -f6); export HOME=${{home:-/}} USER=$u
    if [ "$(id -u "$u")" = "$(id -u)" ]; then exec bash -c "$loop"
    elif [ -z "$home" ]; then exec setpriv --reuid "$u" --regid 0 --clear-groups bash -c "$loop"
    elif command -v setpriv >/dev/null; then
      exec setpriv --reuid "$u" --regid "$(id -g "$u")" --init-groups bash -c "$loop"
    else exec su -m -s "$BASH" -c "$loop" -- "$u"; fi""")
    return await channel.wait_ready()


def _reason(done: ExecResult) -> str:
    return "it took too long" if done.timed_out else done.tail().rpartition(": ")[2] or f"status {done.status}"
