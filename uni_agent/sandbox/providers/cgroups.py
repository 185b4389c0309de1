"""Reading cgroups of version 1 and 2: which ones hold this process, and what the kernel has counted in a sandbox's."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

UNIFIED = ""  # stands for a controller's name in version 2, which has one hierarchy for all of them
COUNTER_FILES = (
    "memory.events", "memory.peak", "memory.max",  # version 2
    "memory.oom_control", "memory.max_usage_in_bytes", "memory.limit_in_bytes",  # version 1
    "pids.events", "pids.peak", "pids.max",
)  # fmt: skip


def own_cgroups() -> dict[str, list[Path]]:
    """For each controller, the folders of this process's cgroup and of its visible ancestors, the innermost first."""
    try:
        memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()]
    except OSError:
        return {}
    paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    found = {}
    for _, _, _, root, mount_point, *_, kind, _, options in (fields for fields in mounts if "cgroup" in fields[-3]):
        for name in [UNIFIED] if kind == "cgroup2" else options.split(","):
            if name in paths and paths[name].is_relative_to(root) and ".." not in paths[name].parts:
                inner = paths[name].relative_to(root)
                found[name] = [Path(mount_point, each) for each in (inner, *inner.parents)]
    return found


def read_small(path: Path | str) -> str:
    """A short file of the kernel's, in a third of the time that `Path.read_text` takes."""
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, 65536).decode()
    finally:
        os.close(file)


def read_number(path: Path) -> int | None:
    """The number in a cgroup's file. None if the file is missing or says that there is no limit."""
    with contextlib.suppress(OSError, ValueError):
        number = int(path.read_bytes())
        return number if number < 1 << 62 else None
    return None


def field(text: str, name: str) -> int:
    """The number after `name` in a file of such pairs, as in /proc and cgroups, or 0."""
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


@dataclass(frozen=True)
class Counters:
    """What the kernel has done to a sandbox's processes, and whether the sandbox's own limits were the reason."""

    oom_kills: int = 0
    reached_memory_limit: bool = False
    peak_memory: int = 0
    failed_forks: int = 0
    reached_pids_limit: bool = False

    @classmethod
    def parse(cls, files: Mapping[str, str]) -> Counters:
        """From the contents of those COUNTER_FILES that exist."""
        numbers = {name: int(text) for name, text in files.items() if text.strip().isdecimal()}
        if "memory.events" in files:
            kills, peak = field(files["memory.events"], "oom_kill"), numbers.get("memory.peak", 0)
            at_limit = field(files["memory.events"], "oom") > 0
        else:  # version 1 does not say whose limit a kill was for, so the peak has to
            kills = field(files.get("memory.oom_control", ""), "oom_kill")
            peak = numbers.get("memory.max_usage_in_bytes", 0)
            at_limit = kills > 0 and peak >= 0.95 * numbers.get("memory.limit_in_bytes", 0)
        failed_forks = field(files.get("pids.events", ""), "max")
        at_pids_limit = "pids.peak" not in numbers or numbers["pids.peak"] >= numbers.get("pids.max", 0)
        return cls(kills, at_limit, peak, failed_forks, failed_forks > 0 and at_pids_limit)
