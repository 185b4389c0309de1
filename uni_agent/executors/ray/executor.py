"""The Ray executor: one queue, which feeds whichever worker has a free slot."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import math
from collections import deque
from typing import TYPE_CHECKING, Self

from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.executors.base import ExecutorSettings
from uni_agent.executors.ray.connect import connect
from uni_agent.model.gate import EndpointChange
from uni_agent.sandbox import SandboxSpec
from uni_agent.service.events import EndpointChanged, Event, Publish, WorkersChanged
from uni_agent.service.item import Attempt, Decision, Result

if TYPE_CHECKING:
    from uni_agent.executors.ray.client import WorkerClient
    from uni_agent.executors.ray.fleet import Fleet

log = logging.getLogger("uni_agent")
ROLLOUTS_PER_WORKER = 32  # when the number of workers is not given
LOG_INTERVAL = 15  # while the workers start


class RayExecutor:
    """It uses Ray as `connect` finds it. Entering raises BadInput if no attempt could run."""

    _fleet: Fleet

    def __init__(self, workers: int | None, settings: ExecutorSettings, publish: Publish) -> None:
        self._workers = workers
        self._settings = settings
        self._publish = publish
        self._slots = 0  # of each worker
        self._queue: deque[asyncio.Future[WorkerClient]] = deque()
        self._pause = 0, False
        self._answered: dict[str, EndpointChange] = {}  # which a new worker is told
        self._ready: int | None = None  # workers, as last published
        self._changed = asyncio.Event()
        self._closed = False
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(connect())
            from uni_agent.executors.ray.fleet import Fleet  # after `connect`, whose settings Ray reads on import
            from uni_agent.executors.ray.remote import live_nodes

            nodes, concurrency = await live_nodes(), self._settings.concurrency
            enough = min(math.ceil(concurrency / ROLLOUTS_PER_WORKER), int(sum(node.cpus for node in nodes)))
            size = min(self._workers or max(len(nodes), enough, 1), concurrency)
            self._slots = math.ceil(concurrency / size)
            settings = dataclasses.replace(self._settings, concurrency=self._slots)
            self._fleet = Fleet(size, settings, self._on_join, self._on_report, self._dispatch)
            stack.push_async_callback(self._fleet.close)
            await self._wait_for_workers()
            self._ready, self._stack = size, stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        self._dispatch()
        await self._stack.aclose()

    async def _wait_for_workers(self) -> None:
        fleet = self._fleet
        while True:
            problems = list(fleet.given_up.values())
            if bad := next((problem for problem in problems if isinstance(problem, BadInput)), None):
                raise bad
            if len(fleet.workers) + len(problems) == fleet.size:
                break
            self._changed.clear()
            try:
                async with asyncio.timeout(LOG_INTERVAL):
                    await self._changed.wait()
            except TimeoutError:
                log.info("Starting the workers (only %d of %d Ray workers are ready)", len(fleet.workers), fleet.size)
        if not fleet.workers:
            raise BadInput(f"{self._no_workers()}. {self._no_workers().policy.fix}")
        if problems:
            log.warning("%d of %d workers did not start: %s", len(problems), fleet.size, problems[0])
        log.info("Ray: %s on %s", _count(len(fleet.workers), "worker"), _count(len(fleet.one_for_each_node()), "node"))

    async def run(self, attempt: Attempt) -> Result:
        turn: asyncio.Future[WorkerClient] = asyncio.get_running_loop().create_future()
        self._queue.append(turn)
        self._dispatch()
        try:
            return await (await turn).run(attempt, self._pause)
        finally:
            if turn.done() and not turn.cancelled() and not turn.exception():
                turn.result().load -= 1
                self._dispatch()

    def decide(self, rollout_id: str, decision: Decision) -> None:
        for worker in self._fleet.workers:
            if worker.is_running(rollout_id):
                worker.send("decide", rollout_id, decision)

    def expect(self, specs: list[SandboxSpec]) -> None:
        """With several nodes, nobody knows yet which will run a rollout. Each then pulls an image when it needs it."""
        if len(workers := self._fleet.one_for_each_node()) == 1:
            workers[0].send("expect", specs)

    async def check_provider(self, spec: SandboxSpec) -> None:
        await asyncio.gather(*(worker.call_if_alive("check_provider", spec) for worker in self._fleet.workers))
        self._fleet.sandboxes.append(spec)

    async def remove_leftovers(self, specs: list[SandboxSpec]) -> None:
        for worker in self._fleet.one_for_each_node() if specs else ():
            await worker.call_if_alive("remove_leftovers", specs)

    async def pause(self) -> None:
        """Returns when each worker has acknowledged or is lost. A later one is told with its first attempt."""
        self._pause = self._pause[0] + 1, True
        await asyncio.gather(*(worker.call_if_alive("pause", self._pause) for worker in self._fleet.workers))

    def resume(self) -> None:
        self._pause = self._pause[0] + 1, False
        for worker in self._fleet.workers:
            worker.send("set_pause", self._pause)

    def _on_join(self, worker: WorkerClient) -> None:
        for change in self._answered.values():
            worker.send("apply_change", change)

    def _on_report(self, source: WorkerClient, events: list[Event]) -> None:
        """What one worker finds out about an endpoint, the others are told, so that all back off together."""
        for event in events:
            if isinstance(event, EndpointChanged):
                if event.change.state == "answered":
                    self._answered[event.change.endpoint] = event.change
                for worker in self._fleet.workers:
                    if worker is not source:
                        worker.send("apply_change", event.change)
            self._publish(event)
        self._dispatch()

    def _dispatch(self) -> None:
        """Called whenever a slot or a worker may have changed."""
        self._changed.set()
        fleet = self._fleet
        ready = [worker for worker in fleet.workers if worker.ready]
        if self._ready not in (None, len(ready)) and not self._closed:
            self._ready = len(ready)
            self._publish(WorkersChanged(len(ready), fleet.size))
        while self._queue:
            if self._queue[0].done():
                self._queue.popleft()
            elif self._closed or len(fleet.given_up) == fleet.size:
                self._queue.popleft().set_exception(self._no_workers())
            elif ready and (worker := min(ready, key=lambda each: each.load)).load < self._slots:
                worker.load += 1
                self._queue.popleft().set_result(worker)
            else:
                return

    def _no_workers(self) -> Fault:
        reason = "the executor is closed" if self._closed else next(iter(self._fleet.given_up.values()))
        return Fault(Kind.NO_WORKERS, f"no Ray worker is available: {str(reason).rstrip('.')}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
