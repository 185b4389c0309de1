"""Finding a CLI for a sandbox: the image's own copy, else the user's `executable`, else the pinned version."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from uni_agent.errors import Fault, Kind
from uni_agent.files import user_path
from uni_agent.sandbox import Sandbox
from uni_agent.sandbox.kits import Kit
from uni_agent.sandbox.quoting import quote
from uni_agent.sandbox.sandbox import SPAWN_TIMEOUT
from uni_agent.schema import KeyProblem

# Not under /tmp, where Codex refuses to keep its helpers. The agent may be another user than the image's.
MAKE_HOME = """for home in /.uni-agent/agent /var/tmp/.uni-agent /tmp/.uni-agent; do
  mkdir -p $home && chmod 777 $home && echo $home && break
done 2>/dev/null"""


@dataclass(frozen=True)
class Installed:
    program: str
    version: str
    home: str  # for the CLI's own files, which must stay out of the task's folder


async def make_home(sandbox: Sandbox) -> str:
    made = await sandbox.exec(MAKE_HOME, user="", timeout=SPAWN_TIMEOUT, tidy=True)
    if not made.ok:
        raise Fault(Kind.SETUP_FAILED, "the agent needs a folder of its own, and not even /tmp can be written")
    return made.text.strip()


async def in_image(sandbox: Sandbox, name: str) -> str | None:
    script = f"{sandbox.agent_prelude()}PATH=$PATH:~/.local/bin; type -P {quote(name)}"
    found = await sandbox.exec(script, timeout=SPAWN_TIMEOUT)
    return found.text.strip() if found.ok else None


async def ask_version(sandbox: Sandbox, program: str) -> str:
    said = await sandbox.exec(f"{sandbox.agent_prelude()}{quote(program)} --version", timeout=60, limit=4096)
    if said.status in (126, 127):
        raise Fault(Kind.SETUP_FAILED, f"{program} does not run in this image: {said.tail(500)}")
    version = re.search(r"\d+\.\d+[\w.+-]*", said.text)
    return version[0] if version and said.ok else "unknown"


def host_program(executable: str, inside: str) -> Path:
    """`executable` is the program, or a folder that holds it at `inside`, with all that it needs."""
    path = user_path(executable)
    program = path / inside if os.path.isdir(path) else path
    if not os.path.isfile(program) or not os.access(program, os.R_OK | os.X_OK):
        fix = "Give the path of its Linux build on this machine, or leave the key out to use the pinned version."
        raise KeyProblem("agent.executable", f"{program} is not a program that can be run. {fix}")
    return program


def copy_kit(executable: str, inside: str) -> Kit:
    program = host_program(executable, inside)
    source, stat = user_path(executable).resolve(), program.stat()

    def copy(folder: Path) -> None:
        if source.is_dir():
            shutil.copytree(source, folder, symlinks=True)
        else:
            (folder / inside).parent.mkdir(parents=True)
            shutil.copy(source, folder / inside)

    identity = repr((source, inside, stat.st_size, stat.st_mtime_ns)).encode()
    return Kit(f"copy-{hashlib.sha256(identity).hexdigest()[:16]}", lambda folder: asyncio.to_thread(copy, folder))
