"""A run's journal: JSON Lines, only ever appended to. A line counts once its newline is there.

`start` opens each launch with the plan and the manifest, `record` gives a rollout's outcome, and `stop` ends a launch.
`usage` gives what the run has used so far or, with a `log_id`, what a rollout had used when it was cut off.
A training run has no plan, and its entries are those of `training`.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from uni_agent.errors import BadInput, choices
from uni_agent.results import layout
from uni_agent.results.record import FORMAT_VERSION, Record
from uni_agent.results.training import Training
from uni_agent.usage import Usage

log = logging.getLogger("uni_agent")


class PlannedRow(NamedTuple):
    uid: str
    instance_id: str
    repo: str | None


@dataclass
class Run:
    """A run as its journal tells it."""

    run_id: str
    rows: list[PlannedRow] = field(default_factory=list)
    n: int = 1
    # data_path, task_config, model_path, served_model_name and manifest, as in the result JSON
    about: dict[str, Any] = field(default_factory=dict)
    records: dict[tuple[str, int], Record] = field(default_factory=dict)
    started_at: float | None = None  # of the first launch
    launches: list[tuple[float, float]] = field(default_factory=list)  # when each began, and its last sign of life
    stopped: str | None = None  # why the last launch ended early
    salt: str = field(default_factory=lambda: os.urandom(8).hex())  # part of its sandboxes' label
    total_usage: Usage = field(default_factory=Usage)  # as last journaled
    cut_off_usage: dict[str, Usage] = field(default_factory=dict)  # of pending rollouts, by log id
    read_up_to: int = 0  # in the journal, so that a running run is read in steps
    training: Training | None = None  # the figures by step, if it is a training run

    def rollouts(self) -> Iterator[Record]:
        """One record for each planned rollout, in order; a pending one for those with none."""
        for row in self.rows:
            for index in range(self.n):
                yield self.records.get((row.uid, index)) or self._pending(row, index)

    def _pending(self, row: PlannedRow, index: int) -> Record:
        log_id = layout.log_id(self.run_id, row.uid, index)
        usage = self.cut_off_usage.get(log_id, Usage())
        return Record(row.uid, row.instance_id, index, log_id, repo=row.repo, usage=usage)

    def usage(self) -> Usage:
        """Of all launches and attempts, those that were cut off or killed included."""
        recorded = sum((record.usage for record in self.records.values()), Usage())
        return max(self.total_usage, recorded, key=lambda usage: usage.prompt_tokens + usage.completion_tokens)

    def apply(self, entry: dict[str, Any]) -> None:
        if self.training or entry.get("training"):
            self.training = self.training or Training()
            self.training.apply(entry, self.read_up_to)
        if entry["type"] == "start":
            self.rows = [PlannedRow(*row) for row in entry["rows"]]
            self.n, self.about, self.stopped = entry["n"], entry["about"], None
            self.started_at = self.started_at or entry["time"]
            self.salt = entry.get("salt", "")
            self.launches.append((entry["time"], entry["time"]))
        elif entry["type"] == "record":
            record = Record.from_json(entry)
            if not (earlier := self.records.get(record.key)) or not earlier.has_verdict:
                self.records[record.key] = record
            self.cut_off_usage.pop(record.log_id, None)
        elif entry["type"] == "usage" and "log_id" in entry:
            self.cut_off_usage[entry["log_id"]] = Usage(**entry["usage"])
        elif entry["type"] == "usage":
            self.total_usage = Usage(**entry["usage"])
        elif entry["type"] == "stop":
            self.stopped = entry["reason"]
        if self.launches and (time := entry.get("time") or entry.get("finished_at")):
            start, end = self.launches[-1]
            self.launches[-1] = start, max(end, time)


def read_run(log_dir: Path, run_id: str, so_far: Run | None = None) -> Run:
    """Read a journal, or only what has been added to it since `so_far`."""
    path, run = layout.journal_path(log_dir, run_id), so_far or Run(run_id)
    try:
        with open(path, "rb") as file:
            file.seek(run.read_up_to)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                _apply_line(run, line, path)
                run.read_up_to += len(line)
    except FileNotFoundError:
        raise BadInput(f"{log_dir} has no run '{run_id}'. {choices(run_id, layout.run_ids(log_dir))}") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    return run


def read_evaluation(log_dir: Path, run_id: str) -> Run:
    """For a command that needs the run's plan, which a training run does not have."""
    if (run := read_run(log_dir, run_id)).training:
        raise BadInput(f"'{run_id}' is a training run, which this command cannot work on. Use `report` or `view`.")
    return run


def _apply_line(run: Run, line: bytes, path: Path) -> None:
    try:
        entry = orjson.loads(line)
    except orjson.JSONDecodeError:
        return  # what a kill or a full disk left of a line; its rollout is pending again
    try:
        if entry.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise BadInput(f"{path} has format version {entry['format_version']}. Upgrade uni-agent to read it.")
        run.apply(entry)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadInput(f"{path}: the line at byte {run.read_up_to} is not a journal entry. Remove it.") from None


def _write_back(fd: int, path: Path) -> None:
    """Copy a deleted file that is still open to its path, and let `fd` stand for the copy."""
    with (
        open(fd, "rb", closefd=False) as deleted,
        open(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o644), "ab") as copy,
    ):
        deleted.seek(0)
        shutil.copyfileobj(deleted, copy)
        copy.flush()
        os.dup2(copy.fileno(), fd, inheritable=False)


class Journal:
    """The writer. With no path, the run is kept in memory only."""

    def __init__(self, run: Run, path: Path | None) -> None:
        self.run = run
        self._path = path
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644) if path else None
        self._size = 0 if self._fd is None else os.fstat(self._fd).st_size
        self._torn = self._fd is not None and self._size > run.read_up_to

    def append(self, entry: dict[str, Any]) -> None:
        """Raises OSError on a full disk, or if the file was emptied or replaced. The entry then counts in memory, and
        the file is as it was."""
        self.run.apply(entry)
        if self._fd is None or self._path is None:
            return
        self._check_file(self._fd, self._path)
        # "#" makes sure that a torn line stays unreadable, also one that lacks only its newline.
        line = memoryview((b"#\n" if self._torn else b"") + orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))
        size, was_torn, self._torn = os.fstat(self._fd).st_size, self._torn, True
        try:
            while line:
                line = line[os.write(self._fd, line) :]
        except OSError:
            os.ftruncate(self._fd, size)
            self._torn = was_torn
            raise
        self._size, self._torn = os.fstat(self._fd).st_size, False

    def _check_file(self, fd: int, path: Path) -> None:
        """Entries must not go to a file that nobody can find. Sizes are compared, because a mounted bucket may give
        one file several inode numbers."""
        try:
            if path.stat().st_size < self._size:
                raise OSError(f"{path} was emptied or replaced during the run, and lacks some of its entries")
        except (FileNotFoundError, NotADirectoryError):
            if path.with_name(f"{self.run.run_id}.lock").exists():  # if that is gone too, the run's claim reports it
                _write_back(fd, path)
                log.warning("The journal %s was deleted or moved during the run, and has been written back.", path)

    def sync(self) -> None:
        """Make the entries so far outlast a power cut. It blocks."""
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.fsync(self._fd)

    def close(self) -> None:
        if self._fd is not None:
            self.sync()
            os.close(self._fd)
