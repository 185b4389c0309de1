"""Keeps a number of workers alive, spread over the nodes, and sweeps up after those that die."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable

from uni_agent.batch.progress import say
from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.executors.ray import janitor
from uni_agent.executors.ray.link import Link
from uni_agent.executors.ray.remote import Node, live_nodes
from uni_agent.model.gate import EndpointChange
from uni_agent.sandbox import SandboxSpec

START_TIMEOUT = 600  # a node may first have to install the job's `pip:` list
STARTS = 3  # failed in a row, after which nothing waits for that worker, though we go on trying
SWEEP_TIMEOUT = 120


class Fleet:
    def __init__(
        self, size: int, slots: int, outage_timeout: float, sandboxes: list[SandboxSpec], on_change: Callable[[], None]
    ) -> None:
        self.size = size
        self.links: list[Link] = []
        self.given_up: dict[int, BadInput | Fault] = {}  # by place in the fleet
        self._settings = slots, outage_timeout, sandboxes
        self._on_change = on_change
        self._placed = Counter[str]()  # workers, live or starting, by node
        self._failures = Counter[str]()  # starts that failed in a row, by node
        self._unswept: list[Link] = []
        self._keepers: list[asyncio.Task[None]] = []
        self._sweeps: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        self._keepers = [asyncio.create_task(self._keep(place)) for place in range(self.size)]

    def one_for_each_node(self) -> list[Link]:
        return list({link.node.id: link for link in self.links}.values())

    async def _keep(self, place: int) -> None:
        node = None
        while True:
            link = await self._recruit(place, node)
            node = link.node
            self.links.append(link)
            self._on_change()
            self._sweep_soon(link)
            reason = await link.listen(self._pass_on)
            self.links.remove(link)
            self._placed[node.id] -= 1
            self._unswept.append(link)
            say(f"Starting another worker, as {reason}")
            self._on_change()

    async def _recruit(self, place: int, before: Node | None) -> Link:
        failures = 0
        while True:
            try:
                link = await self._start_worker(before)
            except (BadInput, Fault) as problem:
                failures += 1
                # Bad input on a node ends a run that has not begun. Later, another node may do.
                hopeless = isinstance(problem, BadInput) and not before
                if hopeless or failures >= STARTS or isinstance(problem.__cause__, TimeoutError):
                    self.given_up[place] = problem
                    self._on_change()
                await asyncio.sleep(min(0.25 * 2 ** min(failures, 8), 60))
            else:
                self.given_up.pop(place, None)
                return link

    async def _start_worker(self, before: Node | None) -> Link:
        """On the node with the fewest. Among equals on the one it had `before`, where there is sweeping to do."""
        try:
            nodes = await live_nodes()
            node = min(nodes, key=lambda each: (self._failures[each.id], self._placed[each.id], each != before))
            link = Link(node)
        except Exception as error:  # noqa: BLE001 - Ray has no one type for a cluster that is gone
            raise Fault(Kind.WORKER_DIED, f"Ray has no node to give: {type(error).__name__}: {error}") from None
        self._placed[node.id] += 1
        try:
            await asyncio.wait_for(link.open(*self._settings), START_TIMEOUT)
        except BaseException as error:
            self._placed[node.id] -= 1
            self._failures[node.id] += 1
            await link.remote.close()
            if isinstance(error, TimeoutError):
                late = f"no worker started on Ray node {node.address} within {START_TIMEOUT} s"
                raise Fault(Kind.WORKER_DIED, late) from error
            raise
        self._failures[node.id] = 0
        return link

    def _pass_on(self, source: Link, changes: list[EndpointChange]) -> None:
        if changes:
            for link in self.links:
                if link is not source:
                    link.send("hear", changes)
        self._on_change()

    def _sweep_soon(self, fresh: Link | None) -> None:
        for dead in self._unswept:
            neighbour = next((link for link in self.links if link.node == dead.node), fresh)
            self._sweeps.add(task := asyncio.create_task(self._sweep(dead, neighbour)))
            task.add_done_callback(self._sweeps.discard)
        self._unswept = []

    async def _sweep(self, dead: Link, link: Link | None) -> None:
        """By `link` if it can, else from here, which still reaches a cloud's sandboxes and this machine's."""
        try:
            async with asyncio.timeout(SWEEP_TIMEOUT):
                if link:
                    with contextlib.suppress(Fault):
                        await link.remote.call("sweep", dead.owner, dead.left_behind)
                        return
                await janitor.sweep(dead.owner, dead.left_behind)
        except (BadInput, Fault, OSError) as error:
            why = str(error) or "it took too long"
            say(f"A dead worker's sandboxes may be left, for `uni-agent clean` after the run: {why}")

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        self._sweep_soon(None)
        await asyncio.gather(*self._sweeps)
        await asyncio.gather(*(link.close() for link in self.links))
        self._unswept, self.links = [link for link in self.links if link.left_behind], []
        self._sweep_soon(None)
        await asyncio.gather(*self._sweeps)
