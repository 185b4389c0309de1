"""The driver's end of one worker."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from uni_agent.errors import Fault, Kind, as_fault
from uni_agent.executors.ray import mirror
from uni_agent.executors.ray.host import identity
from uni_agent.executors.ray.janitor import sort_of
from uni_agent.executors.ray.remote import Node, Remote
from uni_agent.executors.ray.worker import News
from uni_agent.model.gate import EndpointChange
from uni_agent.results import layout
from uni_agent.sandbox import SandboxSpec
from uni_agent.service.item import Attempt, Result

BEAT = 5  # seconds without news after which a worker gets no new attempts
BEATS_TO_LIVE = 12  # counted, not timed, so that a driver that was itself held up blames no one


@dataclass
class _Flight:
    attempt: Attempt
    ended: asyncio.Future[Result | Fault | None]
    unsaved: Fault | None = None  # why its files could not be written


class Link:
    def __init__(self, node: Node) -> None:
        self.remote = Remote(node)
        self.node = node
        self.owner = ""
        self.load = 0
        self.silent = False
        self.endpoint_down = False
        self.left_behind: list[SandboxSpec] = []  # one of each sort that it had when it was lost
        self._flights: dict[int, _Flight] = {}
        self._keys = itertools.count()
        self._lost: Fault | None = None
        self._errands: set[asyncio.Task[None]] = set()

    async def open(self, slots: int, outage_timeout: float, sandboxes: list[SandboxSpec]) -> None:
        await self.remote.load("uni_agent.executors.ray.worker:Worker")
        self.owner = await self.remote.call("prepare", slots, outage_timeout, sandboxes)

    async def run(self, attempt: Attempt) -> Result:
        if self._lost:
            raise Fault(self._lost.kind, self._lost.message)
        log_dir = _make_room(attempt)
        key, flight = next(self._keys), _Flight(attempt, asyncio.get_running_loop().create_future())
        self._flights[key] = flight
        starting = asyncio.create_task(self._start(key, attempt, log_dir))
        try:
            ending = await asyncio.shield(flight.ended)
        except asyncio.CancelledError:
            starting.add_done_callback(lambda _: self.send("cancel", key))
            while not flight.ended.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(flight.ended)
            raise
        if isinstance(ending, Result) and not flight.unsaved:
            return ending
        fault = ending if isinstance(ending, Fault) else flight.unsaved
        raise fault or Fault(Kind.WORKER_DIED, "the worker was stopped")

    async def _start(self, key: int, attempt: Attempt, log_dir: object) -> None:
        try:
            await self.remote.call("start", key, attempt, log_dir)
        except Exception as error:  # noqa: BLE001 - such as a plugin's object that cannot be pickled
            if (fault := as_fault(error)).kind is Kind.WORKER_DIED:
                self.lose(fault)
            self._end(key, fault)

    def send(self, method: str, *args: object) -> None:
        """Call the worker without waiting. One that cannot be told is given up."""

        async def errand() -> None:
            try:
                await self.remote.call(method, *args)
            except Fault as fault:
                self.lose(fault)

        if not self._lost:
            self._errands.add(task := asyncio.create_task(errand()))
            task.add_done_callback(self._errands.discard)

    async def listen(self, on_news: Callable[[Link, list[EndpointChange]], None]) -> Fault:
        """Take in news until the worker is lost, and return why it was."""
        while not self._lost:
            asking = asyncio.create_task(self.remote.call("news"))
            try:
                news = await self._in_time(asking)
            except Fault as fault:
                self.lose(fault)
            else:
                self._take(news)
                on_news(self, news.changes)
            finally:
                asking.cancel()
        return self._lost

    async def _in_time(self, asking: asyncio.Task[News]) -> News:
        for _ in range(BEATS_TO_LIVE):
            await asyncio.wait([asking], timeout=BEAT)
            self.silent = not asking.done()
            if asking.done():
                return asking.result()
        silence = BEAT * BEATS_TO_LIVE
        raise Fault(Kind.WORKER_DIED, f"a worker on Ray node {self.node.address} was silent for {silence} s")

    def _take(self, news: News) -> None:
        self.endpoint_down = news.endpoint_down
        for key, changes in news.files:
            if (flight := self._flights.get(key)) and (folder := flight.attempt.item.folder):
                try:
                    mirror.apply(folder, changes)
                except OSError as error:
                    flight.unsaved = as_fault(error)
        for key, ending in news.ended:
            self._end(key, ending)

    def _end(self, key: int, ending: Result | Fault | None) -> None:
        if flight := self._flights.pop(key, None):
            flight.ended.set_result(ending)

    @property
    def ready(self) -> bool:
        return not self._lost and not self.silent

    def lose(self, fault: Fault) -> None:
        """Make sure that the worker is dead, and fail what it was running."""
        if self._lost:
            return
        self._lost = fault
        self.remote.kill()
        specs = [flight.attempt.item.config.sandbox for flight in self._flights.values()]
        self.left_behind = list({sort_of(spec): spec for spec in specs}.values())
        for key in list(self._flights):
            self._end(key, Fault(Kind.WORKER_DIED, fault.message))

    async def close(self) -> None:
        """Stop its sandboxes, then the worker."""
        try:
            with contextlib.suppress(Fault, TimeoutError):
                if not self._lost:
                    await asyncio.wait_for(self.remote.call("close"), BEAT * BEATS_TO_LIVE)
                    await self.remote.close()
        finally:
            self.lose(Fault(Kind.WORKER_DIED, "the workers were stopped"))


def _make_room(attempt: Attempt) -> object:
    """Set the attempt before aside, which a worker on another disk cannot do. Returns the log folder's identity."""
    item = attempt.item
    if not item.log_dir or not item.folder:
        return None
    try:
        item.log_dir.mkdir(parents=True, exist_ok=True)
        if not item.saved:
            layout.set_aside(item.folder)
    except OSError as error:
        raise as_fault(error) from None
    return identity(item.log_dir)
