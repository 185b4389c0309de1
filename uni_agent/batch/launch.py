"""One launch of a run: validate, claim, resume, run the batch, and write the result whatever happens."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

from uni_agent.batch.batch import Batch
from uni_agent.batch.control import live_control
from uni_agent.batch.events import Planned
from uni_agent.batch.job import Job
from uni_agent.batch.manifest import check_resumable
from uni_agent.batch.plan import Plan
from uni_agent.errors import BadInput
from uni_agent.files import user_path
from uni_agent.results import layout
from uni_agent.results.claim import Claim
from uni_agent.results.default_folder import check_not_left_behind
from uni_agent.results.journal import Journal, Run, read_run
from uni_agent.results.outputs import checked_output
from uni_agent.results.record import FORMAT_VERSION
from uni_agent.results.result import build_result, write_result
from uni_agent.service.events import Event, Publish
from uni_agent.service.service import check_on_event

log = logging.getLogger("uni_agent")


class BatchRunner:
    def __init__(self, job: Job, on_event: Publish | None = None) -> None:
        check_on_event(on_event)
        self._job = job
        self._options = job.options
        self._on_event = on_event
        self._batch: Batch | None = None
        self.result: dict[str, Any] | None = None  # set also when `run` is cancelled, once rollouts have started

    async def run(self) -> dict[str, Any]:
        options, job = self._options, self._job
        layout.check_run_id(options.run_id)
        check_not_left_behind(options.log_folder, options.run_id)
        run = self._catch_up(Run(options.run_id))
        if run.training:
            raise BadInput(f"'{run.run_id}' is a training run, which only its trainer can resume. Change --run-id.")
        if not options.prices and (prices := run.about.get("prices")):  # or the cost would leave this launch out
            earlier = {f"price_{name}": price for name, price in prices.items()}
            options = self._options = job.options = options.model_copy(update=earlier)
        service = job.service(salt := run.salt, self._consume)
        with job.plan(service) as plan, self._claim() as claim:
            self._check_result_path()
            about = job.about(plan)
            self._catch_up(run).salt = salt  # another launch may have come and gone before the claim
            if resumed := bool(run.rows):
                check_resumable(run, about["manifest"], plan, options.n)
            todo = len(plan.rows) * options.n - sum(record.has_verdict for record in run.records.values())
            async with contextlib.AsyncExitStack() as stack:
                if todo:
                    submit = await stack.enter_async_context(job.running(service, plan, todo))
                    await service.remove_leftovers(plan.sandboxes.values() if resumed else ())
                journal = stack.enter_context(contextlib.closing(self._start_journal(run, plan, about)))
                batch = self._batch = Batch(options, plan, journal, resumed)
                self._announce(batch, resumed)
                try:
                    if todo:
                        service.publish(Planned(batch.total, batch.earlier.copy(), batch.usage))
                        async with live_control(service):
                            await batch.run(submit, service.expect)
                finally:
                    result = self._finish(journal, (claim and claim.why_lost()) or batch.stopped)
        return result

    def _announce(self, batch: Batch, resumed: bool) -> None:
        options, todo = self._options, batch.todo
        doing = f"resumed, {todo} of {batch.total} rollouts left" if resumed else f"{todo} rollout{'s' * (todo != 1)}"
        log.info("Run %s: %s%s", options.run_id, doing, f"; logs in {options.log_folder}" if options.log_dir else "")

    def _consume(self, event: Event) -> None:
        if self._batch:
            self._batch.on_event(event)
        if self._on_event:
            self._on_event(event)

    def _catch_up(self, run: Run) -> Run:
        """Add what the journal holds by now, if there is one."""
        log_dir = self._options.log_folder
        there = log_dir and os.path.exists(layout.journal_path(log_dir, run.run_id))
        return read_run(log_dir, run.run_id, run) if log_dir and there else run

    @contextlib.contextmanager
    def _claim(self) -> Iterator[Claim | None]:
        log_dir, loop = self._options.log_folder, asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            claim = None
            if log_dir:
                try:
                    log_dir.mkdir(parents=True, exist_ok=True)
                    claim = Claim(log_dir, self._options.run_id, lambda why: loop.call_soon_threadsafe(self._stop, why))
                    stack.enter_context(claim)
                except OSError as error:
                    raise BadInput(
                        f"--log-dir {log_dir}: {error.strerror}. Give a folder that you can write."
                    ) from None
            yield claim

    def _stop(self, reason: str) -> None:
        if self._batch:
            self._batch.stop(reason)

    def _check_result_path(self) -> None:
        """Refuse a --result-path that cannot be written before any rollout runs."""
        if not self._options.result_path:
            return
        path = checked_output("--result-path", self._options.result_path, self._job.inputs())
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        special = path.exists() and not path.is_file()
        if not (special or (path.parent.is_dir() and os.access(path.parent, os.W_OK))):
            raise BadInput(f"--result-path {path} cannot be written. Name a file in a folder that you can write.")

    def _start_journal(self, run: Run, plan: Plan, about: dict[str, Any]) -> Journal:
        log_dir = self._options.log_folder
        path = layout.journal_path(log_dir, run.run_id) if log_dir else None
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
                write_result(self.result, user_path(path))
            except OSError as error:
                self.result["stopped"] = stopped or f"cannot write --result-path {path}: {error.strerror}"
        return self.result
