"""One launch of a run: validate, claim, resume, run the batch, and write the result whatever happens."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uni_agent import files
from uni_agent.batch.backend import Backend
from uni_agent.batch.batch import Batch
from uni_agent.batch.manifest import check_resumable
from uni_agent.batch.plan import Plan
from uni_agent.batch.progress import say
from uni_agent.config import Resolver
from uni_agent.errors import BadInput
from uni_agent.results import layout
from uni_agent.results.claim import Claim
from uni_agent.results.default_folder import check_not_left_behind
from uni_agent.results.journal import Journal, Run, read_run
from uni_agent.results.record import FORMAT_VERSION
from uni_agent.results.result import build_result, write_result


@contextlib.contextmanager
def open_plan(backend: Backend, salt: str) -> Iterator[Plan]:
    options = backend.options
    config = backend.task_config()
    label = layout.run_label(options.log_folder, options.run_id, salt)
    resolver = Resolver(config, backend.endpoint(), label=label, outage_timeout=options.outage_timeout)
    with files.open_input(options.data_path) as data:
        yield Plan(data, options, resolver)


class Launch:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._options = backend.options
        self._batch: Batch | None = None
        self.result: dict[str, Any] | None = None  # set also when `run` is cancelled, once rollouts have started

    async def run(self) -> dict[str, Any]:
        options = self._options
        layout.check_run_id(options.run_id)
        check_not_left_behind(options.log_folder, options.run_id)
        run = self._catch_up(Run(options.run_id))
        with open_plan(self._backend, salt := run.salt) as plan, self._claim():
            self._check_result_path()
            log_dir, about = options.log_folder, self._backend.about(plan)
            path = layout.journal_path(log_dir, options.run_id) if log_dir else None
            self._catch_up(run).salt = salt  # another launch may have come and gone before the claim
            if resumed := bool(run.rows):
                check_resumable(run, about["manifest"], plan, options.n)
            todo = len(plan.rows) * options.n - sum(record.has_verdict for record in run.records.values())
            async with contextlib.AsyncExitStack() as stack:
                if todo:
                    opened = self._backend.open(plan, min(options.concurrency, todo), resumed)
                    submitter = await stack.enter_async_context(opened)
                journal = stack.enter_context(contextlib.closing(self._start_journal(run, path, plan, about)))
                batch = self._batch = Batch(options, plan, journal)
                batch.progress.note = self._backend.note
                planned = f"{todo} rollout{'s' * (todo != 1)}"
                doing = f"resumed, {todo} of {batch.progress.total} rollouts left" if resumed else planned
                say(f"Run {options.run_id}: {doing}{f'; logs in {log_dir}' if log_dir else ''}")
                try:
                    if todo:
                        await batch.run(submitter)
                finally:
                    result = self._finish(journal, batch.stopped)
        return result

    def _catch_up(self, run: Run) -> Run:
        """Add what the journal holds by now, if there is one."""
        log_dir = self._options.log_folder
        there = log_dir and os.path.exists(layout.journal_path(log_dir, run.run_id))
        return read_run(log_dir, run.run_id, run) if log_dir and there else run

    @contextlib.contextmanager
    def _claim(self) -> Iterator[None]:
        log_dir, loop = self._options.log_folder, asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            if log_dir:
                try:
                    log_dir.mkdir(parents=True, exist_ok=True)
                    claim = Claim(log_dir, self._options.run_id, lambda: loop.call_soon_threadsafe(self._lose_claim))
                    stack.enter_context(claim)
                except OSError as error:
                    raise BadInput(
                        f"--log-dir {log_dir}: {error.strerror}. Give a folder that you can write."
                    ) from None
            yield

    def _lose_claim(self) -> None:
        if self._batch:
            self._batch.stop("another driver has taken over this run")

    def _check_result_path(self) -> None:
        """Find out now, not after hours."""
        if not self._options.result_path:
            return
        path = Path(self._options.result_path).expanduser()
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        special = path.exists() and not path.is_file()
        if path.is_dir() or not (special or (path.parent.is_dir() and os.access(path.parent, os.W_OK))):
            raise BadInput(f"--result-path {path} cannot be written. Name a file in a folder that you can write.")
        for given in (self._options.data_path, self._options.task_config):
            if path.exists() and path.samefile(Path(given).expanduser()):
                raise BadInput(f"--result-path {path} is an input of this run. Name another file.")

    def _start_journal(self, run: Run, path: Path | None, plan: Plan, about: dict[str, Any]) -> Journal:
        start = {"type": "start", "format_version": FORMAT_VERSION, "time": time.time(), "n": self._options.n}
        try:
            journal = Journal(run, path)
            journal.append({**start, "salt": run.salt, "about": about, "rows": [list(row) for row in plan.rows]})
        except OSError as error:
            raise BadInput(f"cannot write {path}: {error.strerror}. Free some space, or move --log-dir.") from None
        return journal

    def _finish(self, journal: Journal, stopped: str | None) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            journal.append({"type": "stop", "time": time.time(), "reason": stopped})
        self.result = build_result(journal.run)
        if path := self._options.result_path:
            try:
                write_result(self.result, Path(path).expanduser())
            except OSError as error:
                self.result["stopped"] = stopped or f"cannot write --result-path {path}: {error.strerror}"
        return self.result
