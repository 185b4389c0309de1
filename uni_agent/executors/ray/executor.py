"""The Ray executor: one queue, which feeds whichever worker has a free slot."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from uni_agent.batch.progress import PLAIN_INTERVAL, say
from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.executors.ray.connect import connect
from uni_agent.sandbox import SandboxSpec
from uni_agent.service.item import Attempt, Result

if TYPE_CHECKING:
    from uni_agent.executors.ray.fleet import Fleet
    from uni_agent.executors.ray.link import Link

ROLLOUTS_PER_WORKER = 32  # when the number of workers is not given


class RayExecutor:
    """`async with RayExecutor(workers, concurrency) as executor`, on one event loop, for as long as you like.

    It uses Ray as `connect` finds it. Each worker first checks its node for `sandboxes`; with `clean`, what earlier
    launches left under their labels is removed. Entering raises BadInput if no attempt could run.
    """

    _fleet: Fleet

    def __init__(
        self,
        workers: int | None,
        concurrency: int,
        outage_timeout: float = 600,
        *,
        sandboxes: Iterable[SandboxSpec] = (),
        clean: bool = False,
    ) -> None:
        self._workers = workers
        self._concurrency = concurrency
        self._outage_timeout = outage_timeout
        self._sandboxes = list(sandboxes)
        self._clean = clean
        self._slots = 0  # of each worker
        self._running = 0
        self._queue: deque[asyncio.Future[Link]] = deque()
        self._changed = asyncio.Event()
        self._closed = False
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(connect())
            from uni_agent.executors.ray.fleet import Fleet  # after `connect`, whose settings Ray reads on import
            from uni_agent.executors.ray.remote import live_nodes

            nodes = await live_nodes()
            enough = min(math.ceil(self._concurrency / ROLLOUTS_PER_WORKER), int(sum(node.cpus for node in nodes)))
            size = min(self._workers or max(len(nodes), enough, 1), self._concurrency)
            self._slots = math.ceil(self._concurrency / size)
            self._fleet = Fleet(size, self._slots, self._outage_timeout, self._sandboxes, self._dispatch)
            stack.push_async_callback(self._fleet.close)
            self._fleet.start()
            waiting = asyncio.create_task(self._say_waiting())
            try:
                await self._muster()
            finally:
                waiting.cancel()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        self._dispatch()
        await self._stack.aclose()

    async def _muster(self) -> None:
        fleet = self._fleet
        while True:
            problems = list(fleet.given_up.values())
            if bad := next((problem for problem in problems if isinstance(problem, BadInput)), None):
                raise bad
            if len(fleet.links) + len(problems) == fleet.size:
                break
            self._changed.clear()
            await self._changed.wait()
        if not fleet.links:
            raise BadInput(f"{self._no_workers()}. {self._no_workers().policy.mend}")
        if problems:
            say(f"{len(problems)} of {fleet.size} workers did not start: {problems[0]}")
        used = fleet.one_for_each_node()
        for link in used if self._clean else ():
            try:
                await link.remote.call("clean", self._sandboxes)
            except Fault as fault:
                say(f"Sandboxes of an earlier launch may be left, for `uni-agent clean` after the run: {fault}")
        say(f"Ray: {_count(len(fleet.links), 'worker')} on {_count(len(used), 'node')}")

    async def _say_waiting(self) -> None:
        while True:
            await asyncio.sleep(PLAIN_INTERVAL)
            say(f"Starting the workers {self.note()}")

    async def run(self, attempt: Attempt) -> Result:
        turn: asyncio.Future[Link] = asyncio.get_running_loop().create_future()
        self._queue.append(turn)
        self._dispatch()
        try:
            return await (await turn).run(attempt)
        finally:
            if turn.done() and not turn.cancelled() and not turn.exception():
                turn.result().load -= 1
                self._running -= 1
                self._dispatch()

    def _dispatch(self) -> None:
        """Called whenever a slot, a worker or the endpoint may have changed."""
        self._changed.set()
        fleet = self._fleet
        while self._queue:
            if self._queue[0].done():
                self._queue.popleft()
            elif self._closed or len(fleet.given_up) == fleet.size:
                self._queue.popleft().set_exception(self._no_workers())
            elif link := self._free_worker():
                link.load += 1
                self._running += 1
                self._queue.popleft().set_result(link)
            else:
                return

    def _free_worker(self) -> Link | None:
        if self._running >= self._concurrency or self.endpoint_down:
            return None
        free = (link for link in self._fleet.links if link.ready and link.load < self._slots)
        return min(free, key=lambda link: link.load, default=None)

    def _no_workers(self) -> Fault:
        reason = "the executor is closed" if self._closed else next(iter(self._fleet.given_up.values()))
        return Fault(Kind.NO_WORKERS, f"no Ray worker can be had: {str(reason).rstrip('.')}")

    @property
    def endpoint_down(self) -> bool:
        return any(link.endpoint_down for link in self._fleet.links)

    def note(self) -> str:
        ready, size = sum(link.ready for link in self._fleet.links), self._fleet.size
        return f"(only {ready} of {size} Ray workers are ready)" if ready < size else ""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
