"""The batch layer: rows times n through the core, each outcome into the journal, until done or stopped."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator

from uni_agent.batch.backend import Submitter
from uni_agent.batch.options import RunOptions
from uni_agent.batch.plan import Plan
from uni_agent.batch.progress import Progress
from uni_agent.errors import BadInput, Fault, Kind, as_fault
from uni_agent.results import layout
from uni_agent.results.journal import Journal
from uni_agent.results.record import Record
from uni_agent.service.item import Item, Result, SavedWork

SYNC_INTERVAL = 2


class EarlyStop:
    """Names the reason once the first rollouts launched have all failed for it, and the model has never answered."""

    def __init__(self, count: int, n: int) -> None:
        self._size = min(count, max(5, 2 * n + 1))  # rollouts of three rows at least, so that no one row stops a run
        self._faults: list[Fault] = []
        self._hope = False

    def reason(self, position: int, result: Result) -> str | None:
        self._hope |= not result.fault or result.record.steps > 0
        if self._hope or not result.fault or position >= self._size:
            return None
        self._faults.append(fault := result.fault)
        if len(self._faults) < self._size or not all(each.kind is fault.kind for each in self._faults):
            return None
        if not fault.policy.run_wide:
            return None
        return f"the first {self._size} rollouts all failed with {fault.kind}: {fault} {fault.policy.mend}"


class Batch:
    def __init__(self, options: RunOptions, plan: Plan, journal: Journal) -> None:
        self._options = options
        self._plan = plan
        self._journal = journal
        self._records = journal.run.records
        verdicts = Counter(record.outcome for record in self._records.values() if record.has_verdict)
        self.progress = Progress(len(plan.rows) * options.n, verdicts)
        self.todo = self.progress.total - verdicts.total()
        self.stopped: str | None = None
        self._first = EarlyStop(self.todo, options.n)
        self._had_verdicts = bool(verdicts)
        self._workers: list[asyncio.Task[None]] = []

    def stop(self, reason: str) -> None:
        """Cancel the rollouts in flight. They stay pending."""
        if not self.stopped:
            self.stopped = reason
            for worker in self._workers:
                worker.cancel()

    async def run(self, submitter: Submitter) -> None:
        if self.stopped:
            return
        items = self._numbered(self._items())
        count = min(self._options.concurrency, self.todo)
        self._workers = [asyncio.create_task(self._work(submitter, items)) for _ in range(count)]
        chores = [asyncio.create_task(self.progress.show()), asyncio.create_task(self._keep_synced())]
        try:
            done, _ = await asyncio.wait(self._workers, return_when=asyncio.FIRST_EXCEPTION)
            for worker in done:
                if not worker.cancelled() and worker.exception():
                    self.stop("an internal error")
                    worker.result()
        except asyncio.CancelledError:
            self.stop("interrupted")
            raise
        finally:
            await asyncio.gather(*self._workers, return_exceptions=True)
            for chore in chores:
                chore.cancel()
            await asyncio.gather(*chores, return_exceptions=True)

    async def _work(self, submitter: Submitter, items: Iterator[tuple[int | None, Item]]) -> None:
        for position, item in items:
            self.progress.running += 1
            try:
                result = await submitter.submit(item)
            finally:
                self.progress.running -= 1
            if result.fault and result.fault.policy.halts:
                self.stop(f"{result.fault}. {result.fault.policy.mend}")
            else:
                self._keep(result.record)
                if position is not None and (reason := self._first.reason(position, result)):
                    self.stop(reason)
            if self.stopped:
                return

    def _keep(self, record: Record) -> None:
        self.progress.counts[record.outcome] += 1
        try:
            self._journal.append({"type": "record", **record.to_json()})
        except OSError as error:
            fault = as_fault(error)
            self.stop(f"cannot write the journal: {fault}. {fault.policy.mend}")

    async def _keep_synced(self) -> None:
        synced = 0
        while True:
            await asyncio.sleep(SYNC_INTERVAL)
            if synced != self.progress.counts.total():
                synced = self.progress.counts.total()
                await asyncio.to_thread(self._journal.sync)

    def _numbered(self, items: Iterator[Item]) -> Iterator[tuple[int | None, Item]]:
        """Rollouts that failed before, in a run that otherwise worked, say nothing about the rest: no number."""
        position = 0
        for item in items:
            if item.earlier_attempts and self._had_verdicts:
                yield None, item
            else:
                yield position, item
                position += 1

    def _items(self) -> Iterator[Item]:
        options, log_dir = self._options, self._options.log_folder
        unfinished = {record.uid for record in self._journal.run.rollouts() if not record.has_verdict}
        try:
            for uid, config in self._plan.configs(unfinished):
                for index in range(options.n):
                    before = self._records.get((uid, index))
                    if not before or not before.has_verdict:
                        log_id = layout.log_id(options.run_id, uid, index)
                        attempts = before.attempts if before else 0
                        yield Item(config, uid, index, log_id, log_dir, attempts, self._saved_work(before))
        except BadInput as error:
            self.stop(str(error))

    def _saved_work(self, before: Record | None) -> SavedWork | None:
        """An agent whose grading failed does not get a second go."""
        if not before or before.error_kind != Kind.GRADING_FAILED or not (log_dir := self._options.log_folder):
            return None
        try:
            return SavedWork(before, (log_dir / before.log_id / layout.PATCH).read_bytes())
        except OSError:
            return None
