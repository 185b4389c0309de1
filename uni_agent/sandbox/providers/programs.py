"""Host programs that handle images and containers: short commands, and long fetches with progress."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE
from typing import Any

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.image_map import is_throttled
from uni_agent.sandbox.output import HeadTail
from uni_agent.sandbox.provider import cache_folder
from uni_agent.sandbox.providers.streams import pauses, shared

AT_ONCE = 32  # short commands; each is a process of some 30 MB
TIMEOUT = 600
FETCH_TIMEOUT = 3600
REPORT_EVERY = 10


@dataclass(frozen=True)
class Answer:
    ok: bool
    text: str
    complaint: str


class Program:
    def __init__(self, program: str) -> None:
        self.program = program

    async def launch(self, *words: str, stdin: int = DEVNULL) -> asyncio.subprocess.Process:
        try:  # in a session of its own, so that Ctrl-C reaches us alone and we can still tidy up
            return await asyncio.create_subprocess_exec(
                self.program, *words, stdin=stdin, stdout=PIPE, stderr=PIPE, start_new_session=True
            )
        except OSError as error:
            raise Fault(Kind.SANDBOX_START, f"cannot run {self.program}: {error}") from None

    async def ask(self, *words: str, timeout: float = TIMEOUT) -> Answer:
        async with shared("short commands", lambda: asyncio.Semaphore(AT_ONCE)):
            return await self.follow(*words, timeout=timeout)

    async def follow(self, *words: str, timeout: float, watch: Callable[[bytes], Any] = len) -> Answer:
        """Run a command to its end, and show `watch` its output as it comes."""

        async def collect(pipe: asyncio.StreamReader | None) -> str:
            kept = HeadTail(16 << 20)
            while pipe and (data := await pipe.read(65536)):
                kept.add(data)
                watch(data)
            return kept.value().decode(errors="replace").strip()

        process = await self.launch(*words)
        try:
            async with asyncio.timeout(timeout):
                text, complaint = await asyncio.gather(collect(process.stdout), collect(process.stderr))
                return Answer(await process.wait() == 0, text, complaint[-2000:])
        except TimeoutError:
            return Answer(False, "", f"`{self.program} {words[0]}` did not end in {timeout:.0f} s")
        finally:
            await end(process)


async def end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        with contextlib.suppress(TimeoutError):  # a helper of its own, such as ssh, may hold its pipes
            await asyncio.wait_for(process.communicate(), 5)


async def fetch(program: Program, title: str, words: list[str]) -> str:
    """Run a pull or a build with progress, again while the registry throttles. Returns its complaint, if it failed."""
    started, last = time.monotonic(), "waiting for the registry"
    waits = pauses(longest=300)

    def watch(data: bytes) -> None:
        nonlocal last
        last = data.decode(errors="replace").strip().rpartition("\n")[2] or last

    async def report() -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY)
            _say(f"{title}: {time.monotonic() - started:.0f} s, {''.join(filter(str.isprintable, last))[:160]}")

    _say(title)
    reporter = asyncio.create_task(report())
    try:
        while not (answer := await program.follow(*words, timeout=FETCH_TIMEOUT, watch=watch)).ok:
            if not is_throttled(answer.complaint) or time.monotonic() - started > 6 * FETCH_TIMEOUT:
                output = answer.text[-1000:] if words[0] == "build" else ""
                return f"{output}\n{answer.complaint}".strip() or "no reason was given"
            await asyncio.sleep(next(waits))
    finally:
        reporter.cancel()
    _say(f"{title}: done in {time.monotonic() - started:.0f} s")
    return ""


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.asynccontextmanager
async def turn_at(image: str) -> AsyncIterator[None]:
    """Keep this user's other processes off an image. With no lock to be had, they merely repeat the work."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            folder = cache_folder() / "locks"
            folder.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context(open(folder / hashlib.sha256(image.encode()).hexdigest()[:32], "w"))
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                await asyncio.sleep(0.25)
        yield
