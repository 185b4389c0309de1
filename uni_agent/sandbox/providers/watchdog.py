"""Watching the host while sandboxes run on it, and enforcing those of their limits that no cgroup enforces.

Measuring a sandbox is slow and reading the host's levels is fast. A sandbox can only pass its limit after the host
has lost as much as the sandbox had left, so it is measured when half of that is lost, and otherwise only rarely.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from pathlib import Path

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox.providers.cgroups import Counters
from uni_agent.sandbox.providers.host import Level, Levels, Resource, read_levels
from uni_agent.sandbox.sharing import shared
from uni_agent.timeouts import Timeout

INTERVAL = 0.1  # seconds between two readings of the host
ROUTINE_AFTER = 2  # seconds, at least, between two routine measurements of one sandbox
ROUTINE_SHARE = 0.02  # of the time that routine measurements of all sandboxes may take
MEASUREMENTS_AT_ONCE = 4
OVERDRAFT = 1.1  # a sandbox is ended a little above its limit, so that it survives an rlimit of the same size

log = logging.getLogger("uni_agent.sandbox")


class Watchdog:
    """Watches one host for the sandboxes of one event loop. It runs only while it has sandboxes."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._levels: Levels = {}
        self._read_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._is_holding = False
        self.watches: set[Watch] = set()
        self.lost: Counter[Resource] = Counter()  # the sum of all decreases of what is free
        self.exhausted_at: dict[Resource, float] = {}
        self.next_routine = 0.0
        self.slots = asyncio.Semaphore(MEASUREMENTS_AT_ONCE)

    @classmethod
    def of(cls, folder: Path | None) -> Watchdog:
        """The watchdog for sandboxes that write to `folder` on this machine. With None, they are on another."""
        return shared(("watchdog", folder), lambda: cls(folder))

    def levels(self, max_age: float = INTERVAL) -> Levels:
        if self._folder and (now := time.monotonic()) - self._read_at >= max_age:
            before, self._levels, self._read_at = self._levels, read_levels(self._folder), now
            for resource, level in self._levels.items():
                self.lost[resource] += max(0, before.get(resource, level).free - level.free)
                if level.is_exhausted:
                    self.exhausted_at[resource] = now
        return self._levels

    async def wait_for_room(self, timeout: float, since: float) -> None:
        """Hold a new sandbox back while the host is low on something, until `timeout` seconds after `since`."""
        if low := self._low():
            if not self._is_holding:
                log.warning("New sandboxes wait for up to %g s: %s.", timeout, self._describe(low))
            self._is_holding = True
            with contextlib.suppress(TimeoutError):
                async with Timeout(max(0, since + timeout - time.monotonic())):
                    while self._low():
                        await asyncio.sleep(5 * INTERVAL)
            if low := self._low():
                kind = Kind.DISK_FULL if low.resource is Resource.DISK else Kind.HOST_EXHAUSTED
                raise Fault(kind, f"{self._describe(low)}, still after {timeout:g} s (UNI_AGENT_HOST_WAIT)")
        self._is_holding = False

    def _low(self) -> Level | None:
        return next((level for level in self.levels().values() if level.is_low), None)

    def _describe(self, level: Level) -> str:
        what = f"the disk that holds {self._folder}" if level.resource is Resource.DISK else "this machine"
        return f"{what} is nearly out of {level.resource} ({level.resource.show(max(0, level.free))} left)"

    def add(self, watch: Watch) -> None:
        self.watches.add(watch)
        self._timer = self._timer or asyncio.get_running_loop().call_later(INTERVAL, self._tick)

    def remove(self, watch: Watch) -> None:
        self.watches.discard(watch)
        if self._timer and not self.watches:
            self._timer.cancel()
            self._timer = None

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(INTERVAL, self._tick)
        with contextlib.suppress(OSError):  # such as too many open files; the next reading will do
            self.levels(max_age=0)
        for watch in self.watches:
            if due := [resource for resource, lost in watch.due_at.items() if self.lost[resource] >= lost]:
                watch.measure_soon(due)
        if (now := time.monotonic()) >= self.next_routine:
            oldest = min(self.watches, key=lambda watch: math.inf if watch.killed_for else watch.measured_at)
            if now - oldest.measured_at >= ROUTINE_AFTER:  # a host whose levels do not show the use, or mask it
                oldest.measure_soon(list(oldest.due_at))


class Watch:
    """One sandbox under a watchdog. It tells what the sandbox did to itself from what the host did to it.

    The resources in `enforced` are measured with `measure`, and `kill` ends the sandbox when one is over its limit.
    """

    def __init__(
        self,
        watchdog: Watchdog,
        limits: Mapping[Resource, int],
        enforced: Collection[Resource],
        measure: Callable[[Resource], Awaitable[int]],
        kill: Callable[[], Awaitable[None]],
    ) -> None:
        self._watchdog, self._measure, self._kill = watchdog, measure, kill
        self._task: asyncio.Task[None] | None = None
        self._started = self.measured_at = time.monotonic()
        self.limits = limits
        self.due_at = {resource: watchdog.lost[resource] + limits[resource] // 2 for resource in enforced}
        self._peaks: Counter[Resource] = Counter()
        self.reached: set[Resource] = set()
        self.killed_for: Resource | None = None
        watchdog.add(self)

    def measure_soon(self, resources: Collection[Resource]) -> None:
        if not self.killed_for and (not self._task or self._task.done()):
            self._task = asyncio.create_task(self._enforce(resources))

    async def _enforce(self, resources: Collection[Resource]) -> None:
        async with self._watchdog.slots:
            began = time.monotonic()
            for resource in resources:
                limit, lost, used = self.limits[resource], self._watchdog.lost[resource], 0
                with contextlib.suppress(Fault, OSError):  # the sandbox has ended
                    used = await self._measure(resource)
                self.due_at[resource] = lost + max(1, limit // 20, (limit - used) // 2)
                self._peaks[resource] = max(self._peaks[resource], used)
                if used >= limit:
                    self.reached.add(resource)
                if used > OVERDRAFT * limit and not self.killed_for:
                    self.killed_for = resource
                    await self._kill()
            self.measured_at = time.monotonic()
            self._watchdog.next_routine = began + (self.measured_at - began) / ROUTINE_SHARE

    async def check(self, counters: Counters) -> None:
        """Raise Wrecked if the sandbox was ended for passing a limit, and a Fault if the host has run out under it."""
        levels = self._watchdog.levels(max_age=INTERVAL / 20)
        harmed = {resource for resource, at in self._watchdog.exhausted_at.items() if at >= self._started}
        harmed |= {Resource.MEMORY} if counters.oom_kills else set()
        harmed |= {Resource.PROCESSES} if counters.failed_forks else set()
        self.reached |= {Resource.MEMORY} if counters.reached_memory_limit else set()
        self.reached |= {Resource.PROCESSES} if counters.reached_pids_limit else set()
        self._peaks[Resource.MEMORY] = max(self._peaks[Resource.MEMORY], counters.peak_memory)
        if unexplained := (harmed - self.reached) & self.due_at.keys():
            await self._enforce(unexplained)
        # A sandbox that took half of what the host has used it up itself, however high its limit is.
        self.reached |= {each for each in harmed & levels.keys() if self._peaks[each] > levels[each].total / 2}
        if self.killed_for:
            raise self.wreck(self.killed_for)
        if harmed := harmed - self.reached:
            raise Fault(Kind.HOST_EXHAUSTED, f"the host ran out of {harmed.pop()} while the sandbox was running")

    def wreck(self, resource: Resource) -> Wrecked:
        limit = f"{resource.show(self.limits[resource])} (sandbox_kwargs.{resource.key})"
        return Wrecked(resource.flag, f"the sandbox ran out of {resource}: its limit is {limit}")

    def flags(self) -> list[str]:
        return sorted(resource.flag for resource in self.reached)

    def describe(self, cpu: str) -> str:
        """Each limit, and what enforces it."""
        means = {resource: "watchdog" if resource in self.due_at else "cgroup" for resource in self.limits}
        each = [f"{resource} {resource.show(limit)} ({means[resource]})" for resource, limit in self.limits.items()]
        return ", ".join([*each, f"CPU {cpu}"])

    async def close(self) -> None:
        self._watchdog.remove(self)
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])


# For each resource, the file of /proc/PID that shows a process's use, the lines to add up, and their unit.
PROC_FILES = {
    Resource.MEMORY: ("smaps_rollup", re.compile(r"^Pss_(?:Anon|Shmem):\s+(\d+)", re.MULTILINE), 1024),
    Resource.PROCESSES: ("status", re.compile(r"^Threads:\s+(\d+)", re.MULTILINE), 1),
}


def usage_in(resource: Resource, text: str) -> int:
    """A sandbox's use of memory or processes, from the PROC_FILES of all its processes joined together."""
    _, lines, unit = PROC_FILES[resource]
    return unit * sum(map(int, lines.findall(text)))
