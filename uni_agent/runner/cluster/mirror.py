"""An attempt's files, from a worker's own disk to the driver's log folder, while they are being written."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from pathlib import Path

LIVE_RATE = 50_000  # bytes a second for a file that is sent whole, so that long trajectories do not flood the driver

Changes = list[tuple[str, bytes]]  # by path in the attempt's folder: the new end of a log, or all of another file


def _is_log(name: str) -> bool:
    return name.endswith(".log")


class Mirror:
    """A log folder of one attempt's own."""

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
            with path.open("rb") as file:
                file.seek(start)
                data = file.read()
            found.append((name, data))
            self._sent[name] = (start + len(data), status.st_mtime_ns, now + len(data) / LIVE_RATE)
        return found

    def remove(self) -> None:
        shutil.rmtree(self.log_dir, ignore_errors=True)


def apply(folder: Path, changes: Changes) -> None:
    for name, data in changes:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if _is_log(name):
            with path.open("ab") as file:
                file.write(data)
        else:
            draft = path.with_name(f".{path.name}.part")
            draft.write_bytes(data)
            os.replace(draft, path)
