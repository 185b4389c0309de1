"""Labels that say which run and which process started a sandbox, so that it can be removed after that process dies."""

from __future__ import annotations

import functools
import hashlib
import os
import socket
import uuid
from collections.abc import Mapping
from pathlib import Path

RUN = "uni-agent.run"
OWNER = "uni-agent.owner"


def current_owner() -> str:
    """An id of this process that no other process has, on any machine and at any time."""
    return f"{_machine_id()}-{os.getpid()}-{_start_time(os.getpid())}"


def is_abandoned(labels: Mapping[str, str], run: str | None) -> bool:
    """Whether `clean` may remove a sandbox with these labels.

    A sandbox whose process is alive is never removed. If its process cannot be seen from here (it belongs to another
    user or machine), it is removed only if the caller names its run, which means that the run is over.
    """
    if RUN not in labels or run not in (None, labels[RUN]):
        return False
    died = has_died(labels.get(OWNER, ""))
    return run is not None if died is None else died


def has_died(owner: str) -> bool | None:
    """Whether the process with this owner label has ended, or None if it cannot be seen from here."""
    machine, _, process = owner.partition("-")
    pid, _, started = process.partition("-")
    return _start_time(int(pid)) != started if machine == _machine_id() and pid.isdecimal() else None


@functools.cache
def _machine_id() -> str:
    """The same for all processes of this user that can see each other's ids."""
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        machine = f"{socket.gethostname()} {uuid.getnode()}"
    return hashlib.sha256(f"{machine} {os.getuid()}".encode()).hexdigest()[:16]


def _start_time(pid: int) -> str | None:
    """When a process started, which tells it from an earlier one with the same id. None if it has ended."""
    try:
        if not os.path.exists("/proc/self/stat"):
            os.kill(pid, 0)
            return "0"
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if fields[0] == b"Z" else fields[19].decode()
