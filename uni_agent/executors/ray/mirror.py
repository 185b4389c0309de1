"""Copies an attempt's files from a worker's own disk to the driver's log folder, while they are being written."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import time
from pathlib import Path

from uni_agent.files import replace_tail, replacing
from uni_agent.results import layout

LIVE_RATE = 50_000  # bytes a second for each file, so that a flood of output does not reach the driver all at once
REWRITTEN = 4096  # a trajectory's last bytes, which its next step may write over. The last sending has all of it

Changes = list[tuple[str, int, bytes]]  # a path in the attempt's folder, an offset, and the file from there on


def _is_log(name: str) -> bool:
    return name.endswith((".log", ".jsonl"))


class Mirror:
    """A temporary log folder for one attempt on a worker."""

    def __init__(self, log_id: str, prefix: str) -> None:
        self.log_dir = Path(tempfile.mkdtemp(prefix=prefix))
        self._folder = self.log_dir / log_id
        self._sent: dict[str, tuple[int, int, float]] = {}  # size, time of change, and when it may be sent again

    def changes(self, *, last: bool = False) -> Changes:
        found, now = [], time.monotonic()
        for path in filter(Path.is_file, self._folder.rglob("*")):
            name, status = str(path.relative_to(self._folder)), path.stat()
            size, changed, due = self._sent.get(name, (0, 0, 0))
            if not last and ((size, changed) == (status.st_size, status.st_mtime_ns) or now < due):
                continue
            start = size if _is_log(name) else 0
            if name == layout.TRAJECTORY and not last:
                start = max(size - REWRITTEN, 0)
            with path.open("rb") as file:
                file.seek(start)
                data = file.read()
            found.append((name, start, data))
            self._sent[name] = (start + len(data), status.st_mtime_ns, now + len(data) / LIVE_RATE)
        return found

    def remove(self) -> None:
        shutil.rmtree(self.log_dir, ignore_errors=True)


def apply(folder: Path, changes: Changes) -> None:
    for name, start, data in changes:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if _is_log(name):
            with path.open("ab") as file:
                file.write(data)
        elif start:
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                replace_tail(file.fileno(), start, data)
        else:
            with replacing(path, sync=False) as draft:
                draft.write(data)
