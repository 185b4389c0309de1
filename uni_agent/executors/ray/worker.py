"""What runs in a worker's actor: a local executor, which takes commands from the driver and reports back in order."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

from uni_agent.errors import Fault, as_fault
from uni_agent.executors.base import ExecutorSettings
from uni_agent.executors.local import LocalExecutor
from uni_agent.executors.ray.host import identity
from uni_agent.executors.ray.janitor import Janitor, mirror_prefix, sweep
from uni_agent.executors.ray.mirror import Changes, Mirror
from uni_agent.limits import collect_cycles_rarely
from uni_agent.log_forwarding import forward_log
from uni_agent.model.gate import EndpointChange
from uni_agent.sandbox import SandboxSpec
from uni_agent.sandbox.ownership import current_owner
from uni_agent.service.events import Event
from uni_agent.service.item import Attempt, Decision, Result

REPORT_INTERVAL = 1  # a report goes out at least this often, which shows that the worker is alive
EVENT_DELAY = 0.01  # events wait this long for others, to be sent in one batch

# Whether the service is paused, after how many times that has changed. Calls may arrive out of order.
PauseState = tuple[int, bool]


@dataclass
class Report:
    events: list[Event] = field(default_factory=list)
    log: list[tuple[int, str]] = field(default_factory=list)  # level and message
    files: list[tuple[str, Changes]] = field(default_factory=list)  # by rollout id, as is the next
    ended: list[tuple[str, Result | Fault | None]] = field(default_factory=list)  # None: it was cancelled


class Worker:
    _executor: LocalExecutor

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[Result]] = {}
        self._mirrors: dict[str, Mirror] = {}
        self._report = Report()
        self._report_due = asyncio.Event()
        self._janitor = Janitor()
        self._pause: PauseState = 0, False
        self._next_scan = 0.0  # of the files of attempts that are still running
        collect_cycles_rarely()
        forward_log(lambda *entry: self._report.log.append(entry))

    async def open(self, settings: ExecutorSettings) -> str:
        """Returns the mark that this process leaves on its sandboxes."""
        self._executor = await LocalExecutor(settings, self._publish).__aenter__()
        return current_owner()

    async def check_provider(self, spec: SandboxSpec) -> None:
        await self._executor.check_provider(spec)

    async def start(self, attempt: Attempt, log_dir: object, pause: PauseState) -> None:
        """`log_dir` is the identity of the driver's log folder. If this node has another, the files are mirrored."""
        item = attempt.item
        self._set_pause(pause)
        if item.log_dir and not (log_dir and identity(item.log_dir) == log_dir):
            try:
                mirror = self._mirrors[item.log_id] = Mirror(item.log_id, mirror_prefix(current_owner()))
            except OSError as error:
                raise as_fault(error) from None
            attempt = dataclasses.replace(attempt, item=dataclasses.replace(item, log_dir=mirror.log_dir))
        self._janitor.watch(item.config.sandbox)
        task = self._tasks[item.log_id] = asyncio.create_task(self._executor.run(attempt))
        task.add_done_callback(lambda _: self._report_due.set())

    async def pause(self, pause: PauseState) -> None:
        """Returns once no model request is in flight."""
        self._set_pause(pause)
        await self._executor.pausing.drained()

    async def run_commands(self, commands: list[tuple[str, tuple[Any, ...]]]) -> None:
        """Call the methods that need no answer, in order."""
        for name, arguments in commands:
            getattr(self, f"_{name}")(*arguments)

    def _set_pause(self, pause: PauseState) -> None:
        self._pause = max(self._pause, pause)
        self._executor.pausing.set(self._pause[1])

    def _cancel(self, rollout_id: str) -> None:
        if task := self._tasks.get(rollout_id):
            task.cancel()

    def _decide(self, rollout_id: str, decision: Decision) -> None:
        self._executor.decide(rollout_id, decision)

    def _expect(self, specs: list[SandboxSpec]) -> None:
        self._executor.expect(specs)

    def _apply_change(self, change: EndpointChange) -> None:
        self._executor.pool.apply(change)

    def _publish(self, event: Event) -> None:
        self._report.events.append(event)
        self._report_due.set()

    async def report(self) -> Report:
        """Wait for something to report. The driver always has one such call open."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REPORT_INTERVAL):
                await self._report_due.wait()
            await asyncio.sleep(EVENT_DELAY)
        self._report_due.clear()
        report, self._report = self._report, Report()
        if scan := time.monotonic() >= self._next_scan:
            self._next_scan = time.monotonic() + REPORT_INTERVAL / 2
        for rollout_id, task in list(self._tasks.items()):
            if task.done():
                del self._tasks[rollout_id]
                report.ended.append((rollout_id, _ending(task)))
            if (scan or task.done()) and (mirror := self._mirrors.get(rollout_id)):
                report.files.append((rollout_id, mirror.changes(last=task.done())))
                if task.done():
                    self._mirrors.pop(rollout_id).remove()
        return report

    async def remove_leftovers(self, specs: list[SandboxSpec]) -> None:
        await self._executor.remove_leftovers(specs)

    async def sweep(self, owner: str, sandboxes: list[SandboxSpec]) -> None:
        await sweep(owner, sandboxes)

    async def close(self) -> None:
        for rollout_id in self._tasks:
            self._cancel(rollout_id)
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        for mirror in self._mirrors.values():
            mirror.remove()
        await self._executor.__aexit__()
        self._janitor.dismiss()


def _ending(task: asyncio.Task[Result]) -> Result | Fault | None:
    if task.cancelled():
        return None
    error = task.exception()
    return as_fault(error) if isinstance(error, Exception) else task.result()
