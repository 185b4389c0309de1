"""Measuring what a local sandbox uses, and sharing out the CPU where no cgroup does. These functions block."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

from uni_agent.sandbox.providers.host import BYTES_PER_FILE, Resource
from uni_agent.sandbox.providers.watchdog import PROC_FILES, usage_in

NICE, NICEST = 5, 19
_next_core = itertools.count()


def measure(resource: Resource, init: int, folder: Path) -> int:
    """`init` is the host's id of the sandbox's process 1, and `folder` is where the sandbox writes."""
    if resource is Resource.DISK:
        return max(_du(folder, "--block-size=1") + _deleted_files(init), _du(folder, "--inodes") * BYTES_PER_FILE)
    text = "".join(_read(f"{process}/{PROC_FILES[resource][0]}") for process in _processes(init))
    if resource is Resource.PROCESSES:
        return usage_in(resource, text)
    # A file in memory that is also mapped shows twice, so only the larger of the two sums is taken.
    return max(usage_in(resource, text), usage_in(resource, text.replace("Pss_Shmem", "")) + _files_in_memory(init))


def _files_in_memory(init: int) -> int:
    dev = f"/proc/{init}/root/dev"
    mounts = [os.statvfs(dev)]
    with contextlib.suppress(FileNotFoundError):
        mounts += [os.statvfs(f"{dev}/shm")] if os.lstat(f"{dev}/shm").st_dev != os.lstat(dev).st_dev else []
    return sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in mounts)


def _processes(init: int) -> list[str]:
    proc = f"/proc/{init}/root/proc"
    return [f"{proc}/{name}" for name in os.listdir(proc) if name.isdecimal()]


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:  # the process has just ended
        return ""


def _du(folder: Path, unit: str) -> int:
    as_root = ["unshare", "--map-root-user"] if os.geteuid() else []  # so that no folder's mode hides its files
    words = [*as_root, "du", "--summarize", "--one-file-system", unit, "--", str(folder)]
    output = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=False).stdout
    return int(output.partition(b"\t")[0] or 0)


def _deleted_files(init: int) -> int:
    """The size of files that are deleted but still open. They take up the disk, and `du` does not see them."""
    sizes = {}
    for process in _processes(init):
        with contextlib.suppress(OSError):
            for link in os.scandir(f"{process}/fd"):
                file = link.stat()
                in_memory = os.readlink(link).startswith(("/memfd:", "/dev/"))
                if stat.S_ISREG(file.st_mode) and not file.st_nlink and not in_memory:
                    sizes[file.st_dev, file.st_ino] = 512 * file.st_blocks
    return sum(sizes.values())


def limit_cpu(init: int, cpu: float | None) -> None:
    """Put a new sandbox behind the runner, and keep it to `cpu` cores. Sandboxes take the cores in turn."""
    os.setpriority(os.PRIO_PROCESS, init, max(NICE, os.getpriority(os.PRIO_PROCESS, 0)))
    if cpu:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(init, {cores[next(_next_core) % len(cores)] for _ in range(min(math.ceil(cpu), 4096))})


def demote_if_greedy(init: int) -> None:
    """Give the lowest priority to a sandbox's running threads if it has more of them than the host has cores."""
    running = [thread for thread in _threads(init) if _read(f"/proc/{thread}/stat").rpartition(") ")[2][:1] == "R"]
    if len(running) > len(os.sched_getaffinity(0)):
        for thread in running:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, thread, NICEST)


def _threads(init: int) -> Iterator[int]:
    """The host's ids of all threads in the sandbox."""
    processes = [str(init)]
    for process in processes:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{process}/task"):
                processes += _read(f"/proc/{process}/task/{thread}/children").split()
                yield int(thread)
