"""The `docker` program, or one that takes its arguments."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE
from typing import Any

from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.sandbox.output import HeadTail
from uni_agent.sandbox.pumped import once, shared

AT_ONCE = 32  # short commands; each is a process of some 30 MB
TIMEOUT = 600


@dataclass(frozen=True)
class Answer:
    ok: bool
    text: str
    complaint: str


class Client:
    def __init__(self, program: str) -> None:
        self.program = program

    def require(self) -> None:
        if not shutil.which(self.program):
            raise BadInput(
                f"the docker provider needs `{self.program}`, which is not on PATH. Install Docker or Podman, name the "
                "program in sandbox.sandbox_kwargs.docker_binary, or use --set sandbox.provider=local."
            )

    async def launch(self, *words: str, stdin: int = DEVNULL) -> asyncio.subprocess.Process:
        try:  # in a session of its own, so that Ctrl-C reaches us alone and we can still tidy up
            return await asyncio.create_subprocess_exec(
                self.program, *words, stdin=stdin, stdout=PIPE, stderr=PIPE, start_new_session=True
            )
        except OSError as error:
            raise Fault(Kind.SANDBOX_START, f"cannot run {self.program}: {error}") from None

    async def ask(self, *words: str, timeout: float = TIMEOUT) -> Answer:
        async with shared("docker commands", lambda: asyncio.Semaphore(AT_ONCE)):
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

    async def address(self) -> str:
        """Where the program finds its daemon, by DOCKER_HOST or its context. Empty for Podman's own program."""

        async def find() -> str:
            answer = await self.ask("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
            return answer.text if answer.ok and "://" in answer.text else ""

        return await once(("docker address", self.program), find)


async def end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        with contextlib.suppress(TimeoutError):  # a helper of its own, such as ssh, may hold its pipes
            await asyncio.wait_for(process.communicate(), 5)
