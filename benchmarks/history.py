"""How long the removal of later git history takes, in a made-up repository of Django's size.

    python benchmarks/history.py

The repository has 33,000 commits and about 500,000 objects in one pack, with deltas. The agent starts at nine tenths
of its history. Building it takes a few minutes; with UNI_AGENT_BENCH_CACHE set to a folder it is built once.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.tasks.patch.history import remove_later_history
from uni_agent.tasks.patch.snapshot import mark_start, take

COMMITS = 33_000
FILES = 6_500
FILES_PER_COMMIT = 4


def commits(count: int) -> Iterator[bytes]:
    """A stream for `git fast-import`: each commit changes one line in a few files, three folders deep."""
    chance = random.Random(0)
    names = [f"top{n % 4}/part{n // 4 % 40}/unit{n // 160 % 5}/file{n}.py" for n in range(FILES)]
    files = {name: [b"value = 0x%x  # a line of code\n" % chance.getrandbits(40) for _ in range(120)] for name in names}
    for number in range(count):
        yield b"commit refs/heads/main\ncommitter a <a@example.invalid> %d +0000\ndata 7\nchange\n" % (10**9 + number)
        for name in chance.sample(names, FILES_PER_COMMIT) if number else names:
            files[name][chance.randrange(120)] = b"value = %d\n" % number
            text = b"".join(files[name])
            yield b"M 644 inline %b\ndata %d\n%b\n" % (name.encode(), len(text), text)
        if number % 100 == 0:
            yield b"reset refs/tags/v%d\nfrom refs/heads/main\n" % number


def build(repository: Path, count: int) -> None:
    git = ["git", "-C", str(repository)]
    repository.mkdir(parents=True)
    subprocess.run([*git, "init", "-qb", "main"], check=True)
    with subprocess.Popen([*git, "-c", "core.compression=1", "fast-import", "--quiet"], stdin=subprocess.PIPE) as child:
        assert child.stdin
        child.stdin.writelines(commits(count))
    subprocess.run([*git, "repack", "-qadf"], check=True)  # as in a clone, old versions are deltas of new ones
    subprocess.run([*git, "checkout", "-qb", "start", f"main~{count // 10}"], check=True)


async def objects(sandbox: Sandbox) -> int:
    return int((await sandbox.exec("git -C /testbed count-objects -v | sed -n 's/^in-pack: //p'")).text)


async def timings(image: str) -> dict[str, float]:
    async with Sandbox(SandboxSpec(image=image)) as sandbox:
        before = await objects(sandbox)
        marks = [time.perf_counter()]
        for _ in range(2):
            await remove_later_history(sandbox)
            marks.append(time.perf_counter())
        start = await mark_start(sandbox)
        marks.append(time.perf_counter())
        await take(sandbox, start)
        marks.append(time.perf_counter())
        steps = ("remove_s", "nothing_to_remove_s", "record_start_s", "take_patch_s")
        seconds = {step: round(marks[index + 1] - marks[index], 2) for index, step in enumerate(steps)}
        return {"objects_before": before, "objects_after": await objects(sandbox), **seconds}


@contextlib.contextmanager
def images_in(folder: Path) -> Iterator[None]:
    saved = dict(os.environ)
    os.environ["UNI_AGENT_IMAGES"] = str(folder)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)


def measure(count: int = COMMITS) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("UNI_AGENT_BENCH_CACHE") or scratch)
        image = folder / f"history-{count}"
        if not image.exists():
            draft = folder / f"{image.name}.{os.getpid()}"
            build(draft / "rootfs/testbed", count)
            draft.rename(image)
        with images_in(folder):
            return {"commits": count, **asyncio.run(timings(image.name))}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=1))
