"""What any trainer's run needs beside its rollouts: a journal, figures for its logger, and a rule for when to stop."""

from __future__ import annotations

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uni_agent.errors import BadInput, Fault, as_fault
from uni_agent.results import layout
from uni_agent.results.claim import Claim
from uni_agent.results.journal import Journal, Run, read_run
from uni_agent.results.record import FORMAT_VERSION
from uni_agent.results.training import PARTITIONS, Figures
from uni_agent.results.training_steps import groups_in
from uni_agent.service.item import Result
from uni_agent.service.mode import Endpoints, Mode
from uni_agent.service.options import ServiceOptions

log = logging.getLogger("uni_agent")
FEWEST_PROMPTS = 3  # that can stop a run, so that no one row does
EMPTY_BATCHES = 3


class TrainingStopped(RuntimeError):
    """No more rollouts can be made. The message has the cause."""


class _WriteOnly(Run):
    def apply(self, entry: dict[str, Any]) -> None:
        """A trainer runs for weeks, and keeps nothing of what it has written."""


def summary_of(result: Result) -> dict[str, Any]:
    """A rollout's record in a training journal."""
    lengths = (len(each["prompt_ids"]) + len(each["response_ids"]) for each in result.work.trajectories)
    return {**result.record.to_json(), "trajectory_tokens": max(lengths, default=0)}


def training_mode(options: ServiceOptions, endpoints: Endpoints) -> Mode:
    """A resumed run keeps its sandboxes' label, so that `uni-agent clean` finds those of its earlier launches too."""
    run_id, log_dir = layout.check_run_id(options.run_id), options.log_folder
    if log_dir and layout.journal_path(log_dir, run_id).exists():
        return Mode(options, endpoints, read_run(log_dir, run_id).salt)
    return Mode(options, endpoints)


class TrainingRun:
    """It may be called from any thread. With no log folder there is no journal, and the rest still works."""

    def __init__(self, mode: Mode, model: str, n: int, batch_size: int, keep_steps: int | None) -> None:
        """`n` is the rollouts for each prompt, and `batch_size` the prompts for each step."""
        self.stopped: str | None = None
        self._log_dir, self._run_id = mode.options.log_folder, mode.options.run_id
        self._batch_size = max(batch_size, FEWEST_PROMPTS)
        self._keep_steps = keep_steps
        self._figures = {partition: Figures() for partition in PARTITIONS}
        self._empty = self._empty_run_wide = 0  # training prompts in a row that gave nothing to train on
        self._pruned_to = self._pruned_at_step = 0  # a place in the journal, and when it was reached
        self._lock, self._pruning = threading.Lock(), threading.Lock()
        with contextlib.ExitStack() as stack:
            self._journal: Journal | None = self._open(self._log_dir, stack) if self._log_dir else None
            start = {"type": "start", "format_version": FORMAT_VERSION, "training": True, "time": time.time()}
            self._append(start | {"rows": [], "n": n, "salt": mode.salt, "about": {"model_path": model}})
            self._resources = stack.pop_all()

    def _open(self, log_dir: Path, stack: contextlib.ExitStack) -> Journal:
        layout.make_log_dir(log_dir)
        stack.enter_context(Claim(log_dir, self._run_id, self.stop))
        path, run = layout.journal_path(log_dir, self._run_id), _WriteOnly(self._run_id)
        if path.exists():
            earlier = read_run(log_dir, self._run_id)
            if earlier.rows:
                raise BadInput(f"{log_dir} has a run '{self._run_id}' that is not a training run. Change run_id.")
            run.read_up_to = earlier.read_up_to
        return stack.enter_context(contextlib.closing(Journal(run, path)))

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the trainer, if anything did."""
        reason = self.stopped or (error and f"{type(error).__name__}: {error}"[:4000])
        with self._lock:
            self._append({"type": "stop", "reason": reason and reason.encode(errors="replace").decode()})
            self._journal = None
            self._resources.close()

    def stop(self, reason: str) -> None:
        if not self.stopped:
            self.stopped = reason
            log.error("Training stops: %s", reason)

    def check(self) -> None:
        if self.stopped:
            raise TrainingStopped(f"Training stopped: {self.stopped}")

    def note_fault(self, fault: Fault | None) -> None:
        if fault and fault.policy.halts:
            self.stop(f"{fault}. {fault.policy.fix}")

    def add_group(self, partition: str, step: int, records: list[dict[str, Any]]) -> None:
        """Record one prompt's rollouts, as `summary_of` gives them. It blocks while it removes old files."""
        with self._lock:
            self._figures[partition].add(records)
            self._append(
                {"type": "group", "partition": partition, "step": step, "time": time.time(), "records": records}
            )
        if self._keep_steps and partition == "train" and step > self._pruned_at_step:
            self._pruned_at_step = step
            self._remove_files(up_to_step=step - self._keep_steps)

    def note_prompt(self, usable: bool, faults: Sequence[Fault], problem: str) -> None:
        """Stop once training prompts have long given nothing. `problem` is this one's cause, if no fault is."""
        run_wide = not usable and bool(faults) and all(fault.policy.run_wide for fault in faults)
        self._empty = 0 if usable else self._empty + 1
        self._empty_run_wide = self._empty_run_wide + 1 if run_wide else 0
        if self._empty_run_wide >= self._batch_size or self._empty >= EMPTY_BATCHES * self._batch_size:
            cause = f"{faults[0].kind}: {faults[0]} {faults[0].policy.fix}" if faults else problem
            self.stop(f"{self._empty} prompts in a row gave nothing to train on. The last one's cause: {cause}")

    def take_figures(self, partition: str) -> dict[str, float]:
        """For the trainer's logger: the figures of the groups that have ended since the last call."""
        with self._lock:
            figures, self._figures[partition] = self._figures[partition], Figures()
            if self._journal:
                self._journal.sync()
        return figures.flat()

    def _append(self, entry: dict[str, Any]) -> None:
        try:
            if self._journal:
                self._journal.append(entry)
        except OSError as error:
            fault = as_fault(error)
            self.stop(f"cannot write the journal: {fault}. {fault.policy.fix}")

    def _remove_files(self, up_to_step: int) -> None:
        """The journal says which folders are this run's, also those of earlier launches."""
        if not self._log_dir:
            return
        path = layout.journal_path(self._log_dir, self._run_id)
        with self._pruning, contextlib.suppress(OSError), open(path, "rb") as journal:
            for self._pruned_to, entry in groups_in(journal, self._pruned_to):  # noqa: B020
                if entry["step"] > up_to_step:
                    break
                for name in (record["log_id"] for record in entry["records"]):
                    if "@" in name and "/" not in name:
                        shutil.rmtree(self._log_dir / name, ignore_errors=True)
