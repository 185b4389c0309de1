"""How much memory, disk and process ids this machine has left, and the limits that a sandbox gets by default."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from uni_agent.sandbox.provider import ProviderConfig
from uni_agent.sandbox.providers.cgroups import UNIFIED, field, own_cgroups, read_number, read_small

MB, GB = 1 << 20, 1 << 30
BYTES_PER_FILE = 4096  # a file counts as at least this much disk, since a file system can also run out of inodes


class Resource(Enum):
    """Something that a sandbox can use up. Each has the flag of a sandbox that did, and the key of its limit."""

    MEMORY = "out_of_memory", "memory_gb"
    PROCESSES = "too_many_processes", "pids"
    DISK = "out_of_disk", "disk_gb"

    def __init__(self, flag: str, key: str) -> None:
        self.flag, self.key = flag, key

    def __str__(self) -> str:
        return self.name.lower()

    def show(self, amount: int) -> str:
        return str(amount) if self is Resource.PROCESSES else f"{amount / GB:.3g} GB"


LOW = {Resource.MEMORY: 512 * MB, Resource.PROCESSES: 512, Resource.DISK: 256 * MB}


@dataclass(frozen=True)
class Level:
    """How much of one resource the host has."""

    resource: Resource
    free: int
    total: int

    @property
    def is_low(self) -> bool:
        """Whether new sandboxes should wait."""
        return self.free < min(LOW[self.resource], self.total / 10)

    @property
    def is_exhausted(self) -> bool:
        """Whether so little is left that a test may fail for that reason alone."""
        return self.free < min(LOW[self.resource], self.total / 10) / 8


Levels = Mapping[Resource, Level]


def read_levels(folder: Path) -> Levels:
    """The levels of this machine, or of the cgroup that this process runs in, and of the disk that holds `folder`."""
    meminfo = read_small("/proc/meminfo")
    tasks = int(read_small("/proc/loadavg").split()[3].partition("/")[2])
    levels = [
        Level(Resource.MEMORY, field(meminfo, "MemAvailable") << 10, field(meminfo, "MemTotal") << 10),
        Level(Resource.PROCESSES, _max_tasks() - tasks, _max_tasks()),
        *_disk_levels(folder),
    ]
    for resource, cgroup, limit in limited_cgroups():
        with contextlib.suppress(OSError):
            levels.append(Level(resource, limit - _usage(resource, cgroup), limit))
    tightest = {}
    for resource in {level.resource for level in levels}:
        each = [level for level in levels if level.resource is resource]
        tightest[resource] = Level(resource, min(one.free for one in each), min(one.total for one in each))
    return tightest


def _disk_levels(folder: Path) -> list[Level]:
    with contextlib.suppress(OSError):
        disk = os.statvfs(folder)
        blocks = Level(Resource.DISK, disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize)
        inodes = Level(Resource.DISK, disk.f_favail * BYTES_PER_FILE, disk.f_files * BYTES_PER_FILE)
        # Inodes count only when they are low. Otherwise the smaller of the two levels would hide the other's changes.
        return [blocks] * bool(blocks.total) + [inodes] * inodes.is_low
    return []


@functools.cache
def _max_tasks() -> int:
    return min(read_number(Path("/proc/sys/kernel", name)) or 1 << 22 for name in ("pid_max", "threads-max"))


@functools.cache
def limited_cgroups() -> list[tuple[Resource, Path, int]]:
    """The cgroups around this process that have a limit, such as a container's or a batch job's."""
    own = own_cgroups()
    files = (
        (Resource.MEMORY, "memory", "memory.limit_in_bytes"),
        (Resource.MEMORY, UNIFIED, "memory.max"),
        (Resource.PROCESSES, "pids", "pids.max"),
        (Resource.PROCESSES, UNIFIED, "pids.max"),
    )
    return [
        (resource, cgroup, limit)
        for resource, controller, name in files
        for cgroup in own.get(controller, ())
        if (limit := read_number(cgroup / name))
    ]


def _usage(resource: Resource, cgroup: Path) -> int:
    """Cached files are not counted, since the kernel drops them when it needs the memory."""
    if resource is Resource.PROCESSES:
        return int(read_small(cgroup / "pids.current"))
    stat = read_small(cgroup / "memory.stat")
    names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
    return sum(field(stat, name) for name in names)


def limits_of(options: ProviderConfig, levels: Levels) -> dict[Resource, int]:
    """A sandbox's limits. One that `options` leaves out is about a quarter of what the host has."""
    memory, disk = 8 * GB, 16 * GB
    if level := levels.get(Resource.MEMORY):
        memory = min(memory, max(level.total // 4, min(2 * GB, level.total // 2)))
    if level := levels.get(Resource.DISK):
        disk = min(disk, max(level.free // 4, min(GB, level.total // 4)))
    return {
        Resource.MEMORY: int(options.memory_gb * GB) if options.memory_gb else memory,
        # Threads count as processes, and many libraries start one for each core.
        Resource.PROCESSES: options.pids or max(1024, 32 * (os.cpu_count() or 1)),
        Resource.DISK: int(options.disk_gb * GB) if options.disk_gb else disk,
    }
