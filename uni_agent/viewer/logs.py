"""The data behind the viewer's pages. Journals are cached and read incrementally; other files are read on request."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uni_agent.errors import BadInput
from uni_agent.results import claim, compare, journal, layout, report, training_steps
from uni_agent.results.folder import inside, open_inside
from uni_agent.results.record import Record
from uni_agent.viewer.table import Table

KEPT_RUNS = 4
CLOCK_SLACK = 1  # seconds by which a file's time may trail the driver's clock


@dataclass
class _Run(journal.Run):
    launched_at: float = 0.0  # of the last launch
    ending: bytes = b""  # the last bytes read, which show whether the journal is still the same one
    table: Table = field(default_factory=Table)

    def apply(self, entry: dict[str, Any]) -> None:
        super().apply(entry)
        if entry["type"] == "start":
            self.launched_at = entry["time"]


class Logs:
    """A thread-safe view of a log folder. Each answer has a `version`, and is None if that equals `known`."""

    def __init__(self, log_dir: Path) -> None:
        self.log_dir = log_dir
        self._lock = threading.Lock()
        self._runs: OrderedDict[str, _Run] = OrderedDict()
        self._headlines: dict[str, tuple[str, dict[str, Any]]] = {}

    def runs(self, known: str = "") -> dict[str, Any] | None:
        headlines, unread = [], []
        for run_id in layout.run_ids(self.log_dir):
            try:
                headlines.append(self._headline(run_id))
            except BadInput as error:
                unread.append(str(error))
        version = _version(headlines, unread)
        answer = {"version": version, "log_dir": str(self.log_dir), "runs": headlines, "unread": unread}
        return None if version == known else answer

    def run(self, run_id: str, known: str = "") -> dict[str, Any] | None:
        with self._lock:
            live, run = self._is_live(run_id), self._read(run_id)
            records = list(run.rollouts()) if live else []  # for any other run, only once it has changed
            running = self._running(run, records) if live else set()
            version = _version(run.read_up_to, run.ending, live, sorted(running))
            if version == known:
                return None
            if run.training:
                return {"version": version, "figures": training_steps.training_figures(run, live)}
            run.table.update(version, records or list(run.rollouts()), running)
            return {
                "version": version,
                "figures": report.figures(run, live, self.log_dir) | {"run_id": run_id},
                "about": run.about,
                **run.table.since(known, self.log_dir),
            }

    def rollout(self, run_id: str, log_id: str, known: str = "") -> dict[str, Any] | None:
        with self._lock:
            live, run = self._is_live(run_id), self._read(run_id)
            siblings = _siblings(run, log_id)
            states = {each.log_id: self._state(run, each, live) for each in siblings}
        numbers = [name for name in self._names(log_id, layout.ATTEMPTS) if name.isdecimal()]
        answer = {
            "record": next(each for each in siblings if each.log_id == log_id).to_json(),
            "state": states[log_id],
            "siblings": [[each.log_id, each.rollout_index, states[each.log_id]] for each in siblings],
            "files": self._files(log_id),
            "attempts": [[name, self._files(log_id, layout.ATTEMPTS, name)] for name in sorted(numbers, key=int)],
        }
        version = _version(answer)
        return None if version == known else {"version": version, **answer}

    def log_ids(self, run_id: str) -> list[str]:
        with self._lock:
            return [record.log_id for record in self._read(run_id).rollouts()]

    def compare(self, a: str, b: str, known: str = "") -> dict[str, Any] | None:
        with self._lock:
            runs = {"a": self._read(a), "b": self._read(b)}
            version = _version([(run.read_up_to, run.ending) for run in runs.values()])
            if version == known:
                return None
            comparison = compare.compare(*map(compare.side_of_run, runs.values()))
            links: dict[str, dict[str, list[Any]]] = {task: {"a": [], "b": []} for task in comparison["changed"]}
            for side, run in runs.items():
                for record in run.rollouts():
                    if record.instance_id in links:
                        links[record.instance_id][side].append([record.log_id, record.rollout_index, record.outcome])
        return {"version": version, **comparison, "links": links}

    def _headline(self, run_id: str) -> dict[str, Any]:
        live = self._is_live(run_id)
        try:
            status = layout.journal_path(self.log_dir, run_id).stat()
        except OSError as error:
            raise BadInput(f"the journal of run '{run_id}' cannot be read: {error.strerror}.") from None
        version = _version(status.st_size, status.st_mtime_ns, live)
        with self._lock:
            if self._headlines.get(run_id, ("",))[0] != version:
                self._headlines[run_id] = version, report.headline(self._read(run_id), live)
            return self._headlines[run_id][1]

    def _read(self, run_id: str) -> _Run:
        if "@" in run_id:  # such as "my-run@train-step7"
            run_id, _, step = run_id.partition("@")
            return _Run(**vars(training_steps.read_step(self.log_dir, self._read(run_id), step)))
        run = self._runs.pop(run_id, None) or _Run(run_id)
        try:
            with open_inside(self.log_dir, layout.journal_path(self.log_dir, run_id).name) as file:
                if _ending(file.fileno(), run.read_up_to) != run.ending:
                    run = _Run(run_id)
                journal.read_run(self.log_dir, run_id, run)
                run.ending = _ending(file.fileno(), run.read_up_to)
        except OSError as error:
            raise BadInput(f"this log folder has no run '{run_id}' that can be read: {error.strerror}.") from None
        self._runs[run_id] = run
        if len(self._runs) > KEPT_RUNS:
            self._runs.popitem(last=False)
        return run

    def _is_live(self, run_id: str) -> bool:
        try:
            return inside(self.log_dir, f"{run_id}.lock").is_file() and claim.is_live(self.log_dir, run_id)
        except OSError:
            return False

    def _running(self, run: _Run, records: list[Record]) -> set[str]:
        started = set(os.listdir(self.log_dir))
        return {each.log_id for each in records if each.log_id in started and self._is_running(run, each)}

    def _state(self, run: _Run, record: Record, live: bool) -> str:
        return "running" if live and self._is_running(run, record) else record.outcome

    def _is_running(self, run: _Run, record: Record) -> bool:
        """Whether this launch has begun the rollout and not ended it. The run must be live."""
        if record.has_verdict or (record.finished_at or 0) >= run.launched_at:
            return False
        try:
            written = inside(self.log_dir, record.log_id, layout.TASK_LOG).stat().st_mtime
            return written >= run.launched_at - CLOCK_SLACK
        except OSError:
            return False

    def _names(self, *folder: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(inside(self.log_dir, *folder)) if name.isprintable())
        except OSError:
            return []

    def _files(self, *folder: str) -> dict[str, dict[str, Any]]:
        files = {}
        for name in self._names(*folder):
            with contextlib.suppress(OSError):
                status = inside(self.log_dir, *folder, name).stat()
                if stat.S_ISREG(status.st_mode):
                    files[name] = {"size": status.st_size, "changed": str(status.st_mtime_ns)}
        return files


def _siblings(run: journal.Run, log_id: str) -> list[Record]:
    """All rollouts of the task that `log_id` is a rollout of."""
    for row in run.rows:
        if log_id.startswith(layout.log_id(run.run_id, row.uid, 0)[:-1]):
            records = list(journal.Run(run.run_id, [row], run.n, records=run.records).rollouts())
            if any(record.log_id == log_id for record in records):
                return records
    raise BadInput(f"run '{run.run_id}' has no rollout {log_id!r}.")


def _ending(fd: int, end: int) -> bytes:
    return os.pread(fd, min(end, 4096), max(0, end - 4096))


def _version(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
