"""The driver's end of one Ray worker."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

from uni_agent.errors import Fault, Kind, as_fault
from uni_agent.executors.ray import mirror
from uni_agent.executors.ray.host import identity
from uni_agent.executors.ray.janitor import cleanup_key
from uni_agent.executors.ray.remote import Node, Remote
from uni_agent.executors.ray.worker import PauseState, Report
from uni_agent.results import layout
from uni_agent.sandbox import SandboxSpec
from uni_agent.service.events import Event
from uni_agent.service.item import Attempt, Result

log = logging.getLogger("uni_agent")
HEARTBEAT = 5  # seconds without a report after which a worker gets no new attempts
MISSED_HEARTBEATS = 12  # it is then given up. They are counted, not timed, so that a frozen driver blames no worker


@dataclass
class _Running:
    attempt: Attempt
    ended: asyncio.Future[Result | Fault | None]
    write_failure: Fault | None = None  # why its files could not be written


class WorkerClient:
    def __init__(self, node: Node) -> None:
        self.remote = Remote(node)
        self.node = node
        self.owner = ""  # the mark on its sandboxes
        self.load = 0
        self.left_behind: list[SandboxSpec] = []  # one of each kind that it had when it was lost
        self._silent = False
        self._running: dict[str, _Running] = {}
        self._lost: Fault | None = None
        self._commands: list[tuple[str, tuple[object, ...]]] = []
        self._sending: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return not self._lost and not self._silent

    def is_running(self, rollout_id: str) -> bool:
        return rollout_id in self._running

    async def run(self, attempt: Attempt, pause: PauseState) -> Result:
        if self._lost:
            raise Fault(self._lost.kind, self._lost.message)
        log_dir, rollout_id = _set_aside_earlier_files(attempt), attempt.item.log_id
        running = self._running[rollout_id] = _Running(attempt, asyncio.get_running_loop().create_future())
        starting = asyncio.create_task(self._start(attempt, log_dir, pause))
        try:
            ending = await asyncio.shield(running.ended)
        except asyncio.CancelledError:
            starting.add_done_callback(lambda _: self.send("cancel", rollout_id))
            while not running.ended.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(running.ended)
            raise
        if isinstance(ending, Result) and not running.write_failure:
            return ending
        fault = ending if isinstance(ending, Fault) else running.write_failure
        raise fault or Fault(Kind.WORKER_DIED, "the worker was stopped")

    async def _start(self, attempt: Attempt, log_dir: object, pause: PauseState) -> None:
        try:
            await self.remote.call("start", attempt, log_dir, pause)
        except Exception as error:  # noqa: BLE001 - such as a plugin's object that cannot be pickled
            if (fault := as_fault(error)).kind is Kind.WORKER_DIED:
                self.lose(fault)
            self._end(attempt.item.log_id, fault)

    async def call_if_alive(self, method: str, *args: object) -> None:
        """Call the worker. If that fails the worker is given up, which ends all that it was doing."""
        try:
            if not self._lost:
                await self.remote.call(method, *args)
        except Fault as fault:
            self.lose(fault)

    def send(self, command: str, *args: object) -> None:
        """Give the worker a command without waiting. Commands arrive in order, in batches."""

        async def send_all() -> None:
            while self._commands:
                batch, self._commands = self._commands, []
                await self.call_if_alive("run_commands", batch)

        self._commands.append((command, args))
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(send_all())

    async def listen(self, on_report: Callable[[WorkerClient, list[Event]], None]) -> Fault:
        """Take in the worker's reports until it is lost, and return why it was."""
        while not self._lost:
            asking = asyncio.create_task(self.remote.call("report"))
            try:
                report = await self._in_time(asking)
            except Fault as fault:
                self.lose(fault)
            else:
                if not self._lost:
                    on_report(self, report.events)
                    self._take(report)
            finally:
                asking.cancel()
        return self._lost

    async def _in_time(self, asking: asyncio.Task[Report]) -> Report:
        for _ in range(MISSED_HEARTBEATS):
            await asyncio.wait([asking], timeout=HEARTBEAT)
            self._silent = not asking.done()
            if asking.done():
                return asking.result()
        silence = HEARTBEAT * MISSED_HEARTBEATS
        raise Fault(Kind.WORKER_DIED, f"a worker on Ray node {self.node.address} was silent for {silence} s")

    def _take(self, report: Report) -> None:
        for level, message in report.log:
            log.log(level, "on Ray node %s: %s", self.node.address, message)
        for rollout_id, changes in report.files:
            if (running := self._running.get(rollout_id)) and (folder := running.attempt.item.folder):
                try:
                    mirror.apply(folder, changes)
                except OSError as error:
                    running.write_failure = as_fault(error)
        for rollout_id, ending in report.ended:
            self._end(rollout_id, ending)

    def _end(self, rollout_id: str, ending: Result | Fault | None) -> None:
        if running := self._running.pop(rollout_id, None):
            running.ended.set_result(ending)

    def lose(self, fault: Fault) -> None:
        """Make sure that the worker is dead, and fail what it was running."""
        if self._lost:
            return
        self._lost = fault
        self.remote.kill()
        specs = [running.attempt.item.config.sandbox for running in self._running.values()]
        self.left_behind = list({cleanup_key(spec): spec for spec in specs}.values())
        for rollout_id in list(self._running):
            self._end(rollout_id, Fault(Kind.WORKER_DIED, fault.message))

    async def close(self) -> None:
        """Stop its sandboxes, then the worker."""
        try:
            with contextlib.suppress(Fault, TimeoutError):
                if not self._lost:
                    async with asyncio.timeout(HEARTBEAT * MISSED_HEARTBEATS):
                        await self.remote.call("close")
                    await self.remote.close()
        finally:
            self.lose(Fault(Kind.WORKER_DIED, "the workers were stopped"))


def _set_aside_earlier_files(attempt: Attempt) -> object:
    """A worker on another disk cannot do this itself. Returns the identity of the log folder."""
    item = attempt.item
    if not item.log_dir or not item.folder:
        return None
    try:
        if not item.saved:
            layout.set_aside(item.folder)
    except OSError as error:
        raise as_fault(error) from None
    return identity(item.log_dir)
