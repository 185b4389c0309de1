"""Running the host's programs for images and containers, such as `docker` and `skopeo`."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE
from typing import Any

from uni_agent.errors import Fault, Kind
from uni_agent.retries import retry
from uni_agent.sandbox.image_map import is_throttled
from uni_agent.sandbox.output import HeadTail
from uni_agent.sandbox.provider import cache_folder
from uni_agent.sandbox.sharing import file_lock, shared

AT_ONCE = 32  # short commands; each is a process of some 30 MB
TIMEOUT = 600
FETCH_TIMEOUT = 3600
THROTTLED_TRIES = 80  # up to 300 s apart, so 6 hours
REPORT_EVERY = 10

log = logging.getLogger("uni_agent.sandbox")


@dataclass(frozen=True)
class Completed:
    ok: bool
    text: str
    stderr: str


class Program:
    def __init__(self, program: str) -> None:
        self.program = program

    async def launch(self, *words: str, stdin: int = DEVNULL) -> asyncio.subprocess.Process:
        try:  # in a session of its own, so that Ctrl-C reaches us alone and we can still clean up
            return await asyncio.create_subprocess_exec(
                self.program, *words, stdin=stdin, stdout=PIPE, stderr=PIPE, start_new_session=True
            )
        except OSError as error:
            raise Fault(Kind.SANDBOX_START, f"cannot run {self.program}: {error}") from None

    async def run(self, *words: str, timeout: float = TIMEOUT) -> Completed:
        async with shared("short commands", lambda: asyncio.Semaphore(AT_ONCE)):
            return await self.run_watched(*words, timeout=timeout)

    async def run_watched(self, *words: str, timeout: float, watch: Callable[[bytes], Any] = len) -> Completed:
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
                text, stderr = await asyncio.gather(collect(process.stdout), collect(process.stderr))
                return Completed(await process.wait() == 0, text, stderr[-2000:])
        except TimeoutError:
            return Completed(False, "", f"`{self.program} {words[0]}` did not end in {timeout:.0f} s")
        finally:
            await terminate(process)


async def terminate(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        with contextlib.suppress(TimeoutError):  # a helper of its own, such as ssh, may hold its pipes
            async with asyncio.timeout(5):
                await process.communicate()


async def fetch(program: Program, title: str, words: list[str]) -> str:
    """Run a pull or a build, log its progress, and repeat it while the registry throttles. Returns its error, or ""."""
    started, last = time.monotonic(), "waiting for the registry"

    def watch(data: bytes) -> None:
        nonlocal last
        last = "".join(filter(str.isprintable, data.decode(errors="replace").strip().rpartition("\n")[2])) or last

    async def report() -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY)
            log.info("%s: %.0f s, %s", title, time.monotonic() - started, last[:160])

    async def attempt() -> Completed:
        done = await program.run_watched(*words, timeout=FETCH_TIMEOUT, watch=watch)
        if not done.ok and is_throttled(done.stderr):
            raise Fault(Kind.SANDBOX_START, done.stderr)
        return done

    log.info("%s", title)
    reporter = asyncio.create_task(report())
    try:
        done = await retry(attempt, tries=THROTTLED_TRIES, when=lambda error: is_throttled(str(error)), most=300)
    except Fault as fault:
        return fault.message
    finally:
        reporter.cancel()
    if not done.ok:
        return f"{done.text[-1000:] if words[0] == 'build' else ''}\n{done.stderr}".strip() or "no reason was given"
    log.info("%s: done in %.0f s", title, time.monotonic() - started)
    return ""


@contextlib.asynccontextmanager
async def image_lock(image: str) -> AsyncIterator[None]:
    """Let one of this user's processes fetch an image at a time. If the cache is read-only, each fetches it."""
    path = cache_folder() / "locks" / hashlib.sha256(image.encode()).hexdigest()[:32]
    async with contextlib.AsyncExitStack() as held:
        with contextlib.suppress(OSError):
            await held.enter_async_context(file_lock(path))
        yield
