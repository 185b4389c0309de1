"""Keeps a number of workers alive, spread over the nodes, and removes the sandboxes of those that die."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable

from uni_agent import retries
from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.executors.base import ExecutorSettings
from uni_agent.executors.ray import janitor
from uni_agent.executors.ray.client import WorkerClient
from uni_agent.executors.ray.remote import Node, live_nodes
from uni_agent.sandbox import SandboxSpec
from uni_agent.service.events import Event

log = logging.getLogger("uni_agent")
START_TIMEOUT = 600  # a node may first have to install the job's `pip:` list
STARTS = 3  # failed in a row, after which nothing waits for that worker, though we go on trying
SWEEP_TIMEOUT = 120


class Fleet:
    def __init__(
        self,
        size: int,
        settings: ExecutorSettings,
        on_join: Callable[[WorkerClient], None],
        on_report: Callable[[WorkerClient, list[Event]], None],
        on_change: Callable[[], None],
    ) -> None:
        """Creating a fleet starts its workers."""
        self.size = size
        self.workers: list[WorkerClient] = []
        self.sandboxes: list[SandboxSpec] = []  # whose providers a new worker checks on its node
        self.given_up: dict[int, BadInput | Fault] = {}  # by place in the fleet
        self._settings = settings
        self._on_join, self._on_report, self._on_change = on_join, on_report, on_change
        self._placed = Counter[str]()  # workers, live or starting, by node
        self._failures = Counter[str]()  # starts that failed in a row, by node
        self._unswept: list[WorkerClient] = []
        self._sweeps: set[asyncio.Task[None]] = set()
        self._supervisors = [asyncio.create_task(self._keep_alive(place)) for place in range(size)]

    def one_for_each_node(self) -> list[WorkerClient]:
        return list({worker.node.id: worker for worker in self.workers}.values())

    async def _keep_alive(self, place: int) -> None:
        node = None
        while True:
            worker = await self._start_until_it_works(place, node)
            node = worker.node
            self.workers.append(worker)
            self._on_join(worker)
            self._on_change()
            self._sweep_soon(worker)
            reason = await worker.listen(self._on_report)
            self.workers.remove(worker)
            self._placed[node.id] -= 1
            self._unswept.append(worker)
            log.warning("Starting another worker, as %s", reason)
            self._on_change()

    async def _start_until_it_works(self, place: int, before: Node | None) -> WorkerClient:
        failures = 0
        while True:
            try:
                worker = await self._start_worker(before)
            except (BadInput, Fault) as problem:
                failures += 1
                # Bad input on a node ends a run that has not begun. Later, another node may do.
                is_fatal = isinstance(problem, BadInput) and not before
                if is_fatal or failures >= STARTS or isinstance(problem.__cause__, TimeoutError):
                    self.given_up[place] = problem
                    self._on_change()
                await asyncio.sleep(retries.backoff(min(failures, 10), most=60))
            else:
                self.given_up.pop(place, None)
                return worker

    async def _start_worker(self, before: Node | None) -> WorkerClient:
        """Use the node with the fewest workers. Among equals prefer `before`, which has the dead worker's sandboxes."""
        try:
            nodes = await live_nodes()
            node = min(nodes, key=lambda each: (self._failures[each.id], self._placed[each.id], each != before))
            worker = WorkerClient(node)
        except Exception as error:  # noqa: BLE001 - Ray has no one type for a cluster that is gone
            raise Fault(Kind.WORKER_DIED, f"Ray cannot provide a node: {type(error).__name__}: {error}") from None
        self._placed[node.id] += 1
        try:
            async with asyncio.timeout(START_TIMEOUT):
                await self._open(worker)
        except BaseException as error:
            self._placed[node.id] -= 1
            self._failures[node.id] += 1
            await worker.remote.close()
            if isinstance(error, TimeoutError):
                late = f"no worker started on Ray node {node.address} within {START_TIMEOUT} s"
                raise Fault(Kind.WORKER_DIED, late) from error
            if isinstance(error, BadInput | Fault) or not isinstance(error, Exception):
                raise
            raise Fault(Kind.WORKER_DIED, f"a worker did not start: {type(error).__name__}: {error}") from None
        self._failures[node.id] = 0
        return worker

    async def _open(self, worker: WorkerClient) -> None:
        await worker.remote.load("uni_agent.executors.ray.worker:Worker")
        worker.owner = await worker.remote.call("open", self._settings)
        for spec in self.sandboxes:
            await worker.remote.call("check_provider", spec)

    def _sweep_soon(self, fresh: WorkerClient | None) -> None:
        for dead in self._unswept:
            neighbour = next((worker for worker in self.workers if worker.node == dead.node), fresh)
            self._sweeps.add(task := asyncio.create_task(self._sweep(dead, neighbour)))
            task.add_done_callback(self._sweeps.discard)
        self._unswept = []

    async def _sweep(self, dead: WorkerClient, worker: WorkerClient | None) -> None:
        """Remove a dead worker's sandboxes through `worker`, or else from here, which reaches cloud and local ones."""
        try:
            async with asyncio.timeout(SWEEP_TIMEOUT):
                if worker:
                    with contextlib.suppress(Fault):
                        await worker.remote.call("sweep", dead.owner, dead.left_behind)
                        return
                await janitor.sweep(dead.owner, dead.left_behind)
        except (BadInput, Fault, OSError) as error:
            why = str(error) or "it took too long"
            log.warning("A dead worker's sandboxes may remain. Run `uni-agent clean` after the run: %s", why)

    async def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        self._sweep_soon(None)
        await asyncio.gather(*self._sweeps)
        await asyncio.gather(*(worker.close() for worker in self.workers))
        self._unswept, self.workers = [worker for worker in self.workers if worker.left_behind], []
        self._sweep_soon(None)
        await asyncio.gather(*self._sweeps)
