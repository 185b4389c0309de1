"""Submits the planned rollouts that have no verdict yet, and keeps the journal, until all are done or it stops."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from uni_agent.batch.job import Submit
from uni_agent.batch.options import RunOptions
from uni_agent.batch.order import Expect, Order, Row
from uni_agent.batch.plan import Plan
from uni_agent.errors import BadInput, Fault, Kind, as_fault
from uni_agent.results import layout
from uni_agent.results.journal import Journal
from uni_agent.results.saved_work import SavedWork, awaiting_grade
from uni_agent.service.events import Cancelled, Event, Finished, Replied
from uni_agent.service.item import Item, Result
from uni_agent.usage import Usage

SYNC_INTERVAL = 2
NO_COST = "--max-cost cannot be held, as the endpoint reports no cost. Give --price-input and --price-output."
NO_USAGE = "--max-cost cannot be held, as the endpoint reports neither tokens nor a cost. Run without it."


class EarlyStop:
    """Stops a run whose first rollouts all fail in the same way before the model has ever answered."""

    def __init__(self, count: int, n: int) -> None:
        self._size = min(count, max(5, 2 * n + 1))  # rollouts of three rows at least, so that no one row stops a run
        self._faults: list[Fault] = []
        self._has_worked = False

    def reason(self, position: int, result: Result) -> str | None:
        self._has_worked |= not result.fault or result.record.steps > 0
        if self._has_worked or not result.fault or position >= self._size:
            return None
        self._faults.append(fault := result.fault)
        if len(self._faults) < self._size or not all(each.kind is fault.kind for each in self._faults):
            return None
        if not fault.policy.run_wide:
            return None
        return f"the first {self._size} rollouts all failed with {fault.kind}: {fault} {fault.policy.fix}"


class Batch:
    def __init__(self, options: RunOptions, plan: Plan, journal: Journal, resumed: bool) -> None:
        self._options = options
        self._plan = plan
        self._journal = journal
        self._resumed = resumed
        self._records = journal.run.records
        self.earlier = Counter(record.outcome for record in self._records.values() if record.has_verdict)
        self.total = len(plan.rows) * options.n
        self.todo = self.total - self.earlier.total()
        self.usage = self._journaled_usage = journal.run.usage()
        if options.prices and self.usage.cost is None:  # earlier launches had no prices, and --max-cost counts them too
            self.usage = options.prices.applied_to(self.usage)
        self.stopped: str | None = None
        self._early_stop = EarlyStop(self.todo, options.n)
        self._unsynced = self._has_replies = False
        self._workers: list[asyncio.Task[None]] = []

    def stop(self, reason: str) -> None:
        """Cancel the rollouts in flight. They stay pending."""
        if not self.stopped:
            self.stopped = reason
            for worker in self._workers:
                worker.cancel()

    async def run(self, submit: Submit, expect: Expect) -> None:
        self._note_total_usage()
        self._stop_at_max_cost()
        unfinished = {record.uid for record in self._journal.run.rollouts() if not record.has_verdict}
        order = Order(self._plan, unfinished, self._records.values())
        with contextlib.ExitStack() as stack:
            try:
                await order.group_by_image(stack)
            except BadInput as error:
                self.stop(str(error))
            except asyncio.CancelledError:
                self.stop("interrupted")
                raise
            if not self.stopped:
                await self._run_rows(submit, order.rows(expect))

    async def _run_rows(self, submit: Submit, rows: Iterator[Row]) -> None:
        items = self._numbered(self._items(rows))
        count = min(self._options.concurrency, self.todo)
        self._workers = [asyncio.create_task(self._work(submit, items)) for _ in range(count)]
        syncing = asyncio.create_task(self._keep_synced())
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
            self._note_total_usage()
            syncing.cancel()
            await asyncio.gather(syncing, return_exceptions=True)

    def on_event(self, event: Event) -> None:
        """Write each outcome to the journal. A rollout whose fault stops the whole run stays pending."""
        match event:
            case Replied(usage):
                self.usage += usage
                self._has_replies = True
                if self._options.max_cost and usage.cost is None and usage.completion_tokens:
                    self.stop(NO_COST)
                self._stop_at_max_cost()
            case Finished(record, fault) if fault and fault.policy.halts:
                self.stop(f"{fault}. {fault.policy.fix}")
                self._note_cut_off(event, record.usage)
            case Finished(record):
                self._append({"type": "record", **record.to_json()})
                # This is judged when a rollout ends, as some CLIs report their tokens only then.
                if self._options.max_cost and self._has_replies and record.has_verdict and self.usage == Usage():
                    self.stop(NO_USAGE)
            case Cancelled(usage):
                self._note_cut_off(event, usage)

    def _stop_at_max_cost(self) -> None:
        if (most := self._options.max_cost) and (self.usage.cost or 0) >= most:
            self.stop(f"the run has cost ${self.usage.cost:,.4f}, which reaches --max-cost. Raise that to go on.")

    def _note_cut_off(self, event: Event, usage: Usage) -> None:
        if usage != Usage():
            self._append({"type": "usage", "log_id": event.id, "usage": usage.to_json()})

    def _note_total_usage(self) -> None:
        """Write the usage so far to the journal, so that a killed launch loses only a few seconds of it."""
        if self.usage != self._journaled_usage:
            self._journaled_usage = self.usage
            self._append({"type": "usage", "usage": self.usage.to_json()})

    def _append(self, entry: dict[str, Any]) -> None:
        try:
            self._unsynced = True
            self._journal.append(entry)
        except OSError as error:
            fault = as_fault(error)
            self.stop(f"cannot write the journal: {fault}. {fault.policy.fix}")

    async def _work(self, submit: Submit, items: Iterator[tuple[int | None, Item]]) -> None:
        for position, item in items:
            try:
                result = await submit(item)
            except BadInput as problem:  # such as a provider that only a later row uses
                return self.stop(str(problem))
            if position is not None and (reason := self._early_stop.reason(position, result)):
                self.stop(reason)
            if self.stopped:
                break
        return None

    async def _keep_synced(self) -> None:
        while True:
            await asyncio.sleep(SYNC_INTERVAL)
            self._note_total_usage()
            if self._unsynced:
                self._unsynced = False
                await asyncio.to_thread(self._journal.sync)

    def _numbered(self, items: Iterator[Item]) -> Iterator[tuple[int | None, Item]]:
        """Number the rollouts for the early stop, but not those that failed before in a run that otherwise worked."""
        position = 0
        for item in items:
            if item.earlier and self.earlier:
                yield None, item
            else:
                yield position, item
                position += 1

    def _items(self, rows: Iterator[Row]) -> Iterator[Item]:
        options, log_dir = self._options, self._options.log_folder
        try:
            for uid, config in rows:
                for index in range(options.n):
                    before = self._records.get((uid, index))
                    if not before or not before.has_verdict:
                        log_id = layout.log_id(options.run_id, uid, index)
                        usage = self._journal.run.cut_off_usage.get(log_id) or (before.usage if before else Usage())
                        yield self._with_saved_work(Item(config, uid, index, log_id, log_dir, before, usage))
        except BadInput as error:
            self.stop(str(error))

    def _with_saved_work(self, item: Item) -> Item:
        """An agent whose grading failed, or was cut off, does not run again. Only its saved patch is graded."""
        if not self._resumed or not item.folder:
            return item
        saved = awaiting_grade(item.folder)
        if not saved and item.earlier and item.earlier.error_kind == Kind.GRADING_FAILED:
            with contextlib.suppress(OSError):
                saved = SavedWork.read(item.folder, item.earlier)
        return dataclasses.replace(item, saved=saved, earlier_usage=saved.record.usage) if saved else item
