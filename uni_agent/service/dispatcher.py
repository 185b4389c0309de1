"""Takes each rollout through its attempts, under the concurrency limit and the retry rules."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

from uni_agent import retries
from uni_agent.config.rows import RESOURCES
from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.executors.base import Executor
from uni_agent.results.record import Record
from uni_agent.results.recorder import Recorder
from uni_agent.results.saved_work import awaiting_grade
from uni_agent.sandbox import SandboxSpec
from uni_agent.service import events
from uni_agent.service.item import Attempt, Item, Result, SessionSource
from uni_agent.service.mode import Mode
from uni_agent.service.scheduling.history import RowLengths
from uni_agent.service.scheduling.scheduler import Scheduler
from uni_agent.service.slots import Slots
from uni_agent.usage import Usage

log = logging.getLogger("uni_agent")
DIRECT = "agent.connection is direct, so the agent's model calls do not pass through uni-agent"


@dataclasses.dataclass
class _InFlight:
    item: Item
    task: asyncio.Task[Any]
    rank: float
    usage: Usage  # over all its attempts
    attempts: int = 0
    stopped: bool = False


class Dispatcher:
    executor: Executor

    def __init__(self, mode: Mode, concurrency: int, publish: events.Publish) -> None:
        self.concurrency = concurrency
        self.lengths = RowLengths()
        self._mode = mode
        self._attempts = mode.options.attempts
        self._publish = publish
        self._slots = Slots(concurrency)
        self._scheduler: Scheduler | None = None
        self._tasks: dict[str, asyncio.Task[Result]] = {}  # by rollout id; these include the ones that wait for a slot
        self._in_flight: dict[str | None, _InFlight] = {}
        self._checks: dict[str, asyncio.Task[None]] = {}  # of providers
        self._pauses = 0
        self._has_direct_agent = False

    @contextlib.asynccontextmanager
    async def serving(self, sessions: SessionSource | None) -> AsyncIterator[None]:
        """Leaving the block cancels the rollouts in flight, and waits until their sandboxes have stopped."""
        self._sessions = sessions
        endpoints, cache_tokens = self._mode.endpoints, self._mode.options.cache_tokens
        self._scheduler = Scheduler(endpoints, cache_tokens, self.executor.decide, self._publish)
        try:
            yield
        finally:
            tasks = [*self._tasks.values(), *self._checks.values()]
            for task in tasks:
                task.cancel()  # also if `cancelling()`, which may only mean that a time limit inside it has passed
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._scheduler.aclose()

    def receive(self, event: events.Event) -> None:
        """Take an event from the executor."""
        if self._scheduler:
            self._scheduler.on_event(event)
        if isinstance(event, events.Replied) and (rollout := self._in_flight.get(event.id)):
            rollout.usage += event.usage
        if not isinstance(event, events.EndpointChanged) or event.change.state != "answered":
            self._publish(event)

    async def submit(self, item: Item) -> Result:
        if item.log_id in self._tasks:
            raise BadInput(f"the rollout {item.log_id} is in flight already. Give each prompt a uid of its own.")
        task = self._tasks[item.log_id] = asyncio.create_task(self._rollout(item))
        task.add_done_callback(lambda _: self._tasks.pop(item.log_id))
        return await task

    async def check_provider(self, spec: SandboxSpec) -> None:
        """Check a provider once for all callers. A check that failed is repeated for the next caller."""
        key = f"{spec.provider} {spec.network} {spec.options.model_dump(exclude=set(RESOURCES))}"
        check = self._checks.get(key)
        if not check or (check.done() and (check.cancelled() or check.exception())):
            check = self._checks[key] = asyncio.create_task(self.executor.check_provider(spec))
        await asyncio.shield(check)

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        if self._has_direct_agent:
            raise BadInput(f"this service cannot pause: {DIRECT}. Set it to tunnel.")
        self._pauses += 1
        try:
            await self.executor.pause()
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self.executor.resume()

    def stop(self, instance_id: str) -> int:
        """End this row's rollouts in flight as errors. Returns how many those are."""
        found = [each for each in self._in_flight.values() if each.item.config.instance_id == instance_id]
        for rollout in found:
            if not rollout.stopped:
                rollout.stopped = True
                rollout.task.cancel()
        return len(found)

    async def _rollout(self, item: Item) -> Result:
        self._note_direct_agent(item)
        # A row that is known to be long goes ahead by that much, so that it does not end last. No row waits for ever.
        rank = time.monotonic() - self.lengths.above_average(item.config.instance_id)
        await self.check_provider(item.config.sandbox)
        async with self._slots.take(rank):
            task = asyncio.current_task()
            assert task
            rollout = self._in_flight[item.log_id] = _InFlight(item, task, rank, item.earlier_usage)
            self._publish(events.Started(**item.identity))
            try:
                result = await self._run_attempts(rollout)
            except asyncio.CancelledError:
                if not rollout.stopped or task.uncancel():
                    self._publish(events.Cancelled(rollout.usage, **item.identity))
                    raise
                result = _failed(rollout, Fault(Kind.STOPPED, "it was stopped on request"))
            finally:
                del self._in_flight[item.log_id]
        self._learn_from(item, result.record)
        self._publish(events.Finished(result.record, result.fault, **item.identity))
        return result

    async def _run_attempts(self, rollout: _InFlight) -> Result:
        """Return the first verdict, or the last fault. Only faults are retried: anything else would be best-of-n."""
        while True:
            rollout.attempts += 1
            result, item = await self._attempt(rollout), rollout.item
            if not result.fault or not result.fault.policy.retry or rollout.attempts >= self._attempts:
                return result
            rollout.usage = result.record.usage
            self._publish(events.Retried(result.fault, **item.identity))
            if result.fault.kind is Kind.WORKER_DIED and not item.saved and not item.keep_work:
                rollout.item = dataclasses.replace(item, saved=awaiting_grade(item.folder))
            await asyncio.sleep(retries.backoff(rollout.attempts))

    async def _attempt(self, rollout: _InFlight) -> Result:
        assert self._scheduler
        item, asked = rollout.item, time.monotonic()
        try:
            async with self._scheduler.attempt(item, rollout.rank) as scheduled:
                held = round(time.monotonic() - asked, 3) if scheduled else 0
                attempt = Attempt(
                    item, rollout.attempts, self._attempts, self._sessions, rollout.usage, scheduled, held
                )
                return await self.executor.run(attempt)
        except Fault as fault:  # the worker is gone
            return _failed(rollout, fault)

    def _learn_from(self, item: Item, record: Record) -> None:
        if record.has_verdict and record.steps and self._scheduler:
            self.lengths.add(record.instance_id, record.working_seconds)
            if self._has_direct_agent and item.config.make_agent().is_direct(item.config.sandbox):
                self._scheduler.note_direct_agent(record.prompt_tokens / record.steps)

    def _note_direct_agent(self, item: Item) -> None:
        if not self._has_direct_agent and not item.saved and item.config.make_agent().is_direct(item.config.sandbox):
            self._has_direct_agent = True
            log.warning(
                "%s. Its conversation and usage come from its transcript, its time limit counts all waiting, it can be "
                "held only before it starts, and the service cannot pause.",
                DIRECT,
            )


def _failed(rollout: _InFlight, fault: Fault) -> Result:
    """The result of an attempt that could not give one itself."""
    record = rollout.item.new_record(rollout.attempts)
    record.finished_at, record.usage = time.time(), rollout.usage
    record.set_error(fault)
    with contextlib.suppress(OSError), contextlib.closing(Recorder(rollout.item.folder, record)) as recorder:
        recorder.log(f"error {fault.kind}", fault.message)
    return Result(record, fault)
