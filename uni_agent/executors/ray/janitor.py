"""Removes a dead worker's sandboxes. Ray kills workers at once when their driver dies, so this outlives them."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from uni_agent.executors.ray.host import CODE_PREFIX
from uni_agent.sandbox import SandboxSpec, load_provider
from uni_agent.sandbox.ownership import current_owner

# Until its input ends it is only a shell. It is no child of the worker, since Ray kills those.
WAIT = 'exec 3<&0; { notes=$(cat <&3); case $notes in *.) ;; *) printf %s "$notes" | "$@" ;; esac; } &'


def cleanup_key(spec: SandboxSpec) -> tuple[str, str, str]:
    """Sandboxes with the same key are found by one call of `clean`."""
    return spec.provider, spec.label, repr(spec.options)


def mirror_prefix(owner: str) -> str:
    return f"uni-agent-logs.{owner}."


class Janitor:
    def __init__(self) -> None:
        self._known: set[tuple[str, str, str]] = set()
        theirs, ours = os.pipe()
        self._notes = open(ours, "wb", buffering=0)  # noqa: SIM115
        subprocess.run(
            ["/bin/sh", "-c", WAIT, "uni-agent-janitor", sys.executable, "-m", __name__, current_owner()],
            stdin=theirs,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
            start_new_session=True,
            check=True,
        )
        os.close(theirs)

    def watch(self, spec: SandboxSpec) -> None:
        if cleanup_key(spec) not in self._known:
            self._known.add(cleanup_key(spec))
            self._note(
                base64.b64encode(pickle.dumps(SandboxSpec(spec.provider, label=spec.label, options=spec.options)))
            )

    def dismiss(self) -> None:
        self._note(b".")
        self._notes.close()

    def _note(self, line: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # someone killed it; the driver sweeps too
            self._notes.write(line + b"\n")


async def sweep(owner: str, sandboxes: list[SandboxSpec]) -> None:
    """Remove what one dead worker left, while others are at work under the same label."""
    for folder in Path(tempfile.gettempdir()).glob(f"{mirror_prefix(owner)}*"):
        shutil.rmtree(folder, ignore_errors=True)
    for spec in sandboxes:
        await load_provider(spec.provider).clean_owner(owner, spec.label, spec.options)


def _main() -> None:
    try:
        asyncio.run(sweep(sys.argv[1], [pickle.loads(base64.b64decode(line)) for line in sys.stdin]))
    finally:
        for folder in map(Path, sys.path):
            if folder.name.startswith(CODE_PREFIX):
                shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main()
