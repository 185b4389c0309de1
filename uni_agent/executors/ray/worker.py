"""What runs in a worker's actor. All that it has to say goes out through `news`, and so arrives in order."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
from dataclasses import dataclass, field

from uni_agent.errors import Fault, as_fault
from uni_agent.executors.ray.host import identity
from uni_agent.executors.ray.janitor import Janitor, mirror_prefix, sweep
from uni_agent.executors.ray.mirror import Changes, Mirror
from uni_agent.limits import collect_cycles_rarely, raise_file_limit
from uni_agent.model import ModelPool
from uni_agent.model.gate import EndpointChange
from uni_agent.sandbox import SandboxSpec, load_provider
from uni_agent.sandbox.ownership import current_owner
from uni_agent.service.attempt import run_attempt
from uni_agent.service.item import Attempt, Result

NEWS_INTERVAL = 1


@dataclass
class News:
    files: list[tuple[int, Changes]] = field(default_factory=list)
    ended: list[tuple[int, Result | Fault | None]] = field(default_factory=list)  # None: it was cancelled
    changes: list[EndpointChange] = field(default_factory=list)
    endpoint_down: bool = False


class Worker:
    def __init__(self) -> None:
        self._tasks: dict[int, asyncio.Task[Result]] = {}
        self._mirrors: dict[int, Mirror] = {}
        self._urgent = asyncio.Event()
        self._pool = ModelPool(0, self._report)
        self._changes: list[EndpointChange] = []
        self._janitor = Janitor()
        self._next_scan = 0.0  # of the files of attempts that are still running
        collect_cycles_rarely()

    async def prepare(self, slots: int, outage_timeout: float, sandboxes: list[SandboxSpec]) -> str:
        """Check this node, and return the mark that this process leaves on its sandboxes."""
        self._pool.outage_timeout = outage_timeout
        raise_file_limit(slots)
        for spec in sandboxes:
            await load_provider(spec.provider).preflight(spec)
        return current_owner()

    async def start(self, key: int, attempt: Attempt, log_dir: object) -> None:
        """`log_dir` is the identity of the driver's log folder."""
        item = attempt.item
        if item.log_dir and not (log_dir and identity(item.log_dir) == log_dir):
            try:
                mirror = self._mirrors[key] = Mirror(item.log_id, mirror_prefix(current_owner()))
            except OSError as error:
                raise as_fault(error) from None
            attempt = dataclasses.replace(attempt, item=dataclasses.replace(item, log_dir=mirror.log_dir))
        self._janitor.watch(item.config.sandbox)
        self._tasks[key] = asyncio.create_task(run_attempt(attempt, self._pool))
        self._tasks[key].add_done_callback(lambda _: self._urgent.set())

    async def cancel(self, key: int) -> None:
        if (task := self._tasks.get(key)) and not task.cancelling():
            task.cancel()

    async def news(self) -> News:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._urgent.wait(), NEWS_INTERVAL)
        self._urgent.clear()
        news = News(changes=self._changes, endpoint_down=any(gate.down for gate in self._pool.gates.values()))
        self._changes = []
        if scan := time.monotonic() >= self._next_scan:
            self._next_scan = time.monotonic() + NEWS_INTERVAL / 2
        for key, task in list(self._tasks.items()):
            if task.done():
                del self._tasks[key]
                news.ended.append((key, _ending(task)))
            if (scan or task.done()) and (mirror := self._mirrors.get(key)):
                news.files.append((key, mirror.changes(last=task.done())))
                if task.done():
                    self._mirrors.pop(key).remove()
        return news

    async def hear(self, changes: list[EndpointChange]) -> None:
        for change in changes:
            self._pool.apply(change)

    def _report(self, change: EndpointChange) -> None:
        self._changes.append(change)
        self._urgent.set()

    async def clean(self, sandboxes: list[SandboxSpec]) -> None:
        """Remove what earlier launches left. No worker may have a sandbox yet."""
        for spec in sandboxes:
            await load_provider(spec.provider).clean(spec.label, spec.options)

    async def sweep(self, owner: str, sandboxes: list[SandboxSpec]) -> None:
        await sweep(owner, sandboxes)

    async def close(self) -> None:
        for key in self._tasks:
            await self.cancel(key)
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        for mirror in self._mirrors.values():
            mirror.remove()
        await self._pool.close()
        self._janitor.dismiss()


def _ending(task: asyncio.Task[Result]) -> Result | Fault | None:
    if task.cancelled():
        return None
    error = task.exception()
    return as_fault(error) if isinstance(error, Exception) else task.result()
