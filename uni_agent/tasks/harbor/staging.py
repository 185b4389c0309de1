"""Run our own scripts in a task's sandbox, and upload folders to it. This needs only bash and coreutils."""

from __future__ import annotations

import os
import stat

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import ExecResult, Sandbox
from uni_agent.sandbox.quoting import quote
from uni_agent.sandbox.sandbox import FILE_TIMEOUT
from uni_agent.tasks.harbor.archive import Tree

# Before the task's PATH, and before /usr/local, where an agent installs programs.
SYSTEM_PATH = "PATH=/usr/bin:/bin:$PATH\n"


async def as_root(sandbox: Sandbox, script: str, stdin: bytes = b"") -> ExecResult:
    return await sandbox.exec(SYSTEM_PATH + script, stdin=stdin, user="", timeout=FILE_TIMEOUT, tidy=True)


async def must(sandbox: Sandbox, kind: Kind, doing: str, script: str, stdin: bytes = b"") -> str:
    done = await as_root(sandbox, "set -e\n" + script, stdin)
    if not done.ok:
        await sandbox.provider.check()
        raise Fault(kind, f"cannot {doing}: {'it took too long' if done.timed_out else done.tail()}")
    return done.text


async def upload(sandbox: Sandbox, kind: Kind, tree: Tree, folder: str, owner: str, script: str = "") -> None:
    """Write a tree into `folder` in one round trip, and make `script` in it executable."""
    lines = [f"mkdir -p -- {quote(folder)}", f"cd -- {quote(folder)}", *_writes(tree)]
    lines += [f"chown -h -- {quote(owner)} {quote(f'./{name}')}" for name in tree if owner]
    lines += [f"chmod +x {script}"] if script else []
    content = b"".join(entry.data for entry in tree.values() if stat.S_ISREG(entry.mode))
    await must(sandbox, kind, f"write {folder}", "\n".join(lines), content)


def _writes(tree: Tree) -> list[str]:
    """Files come one after the other on standard input. Modes are set last, since a folder may be read-only."""
    writes, modes = [], []
    for name, entry in tree.items():
        path = quote(f"./{name}")
        if stat.S_ISLNK(entry.mode):
            writes.append(f"ln -sfn -- {quote(os.fsdecode(entry.data))} {path}")
            continue
        if stat.S_ISDIR(entry.mode):
            writes.append(f"mkdir -p {path}")
        elif entry.data:
            writes.append(f"dd of={path} bs={len(entry.data)} count=1 iflag=fullblock status=none")
        else:
            writes.append(f": >{path}")
        modes.append(f"chmod {stat.S_IMODE(entry.mode):o} {path}")
    return [*writes, *reversed(modes)]
