"""The lock that lets only one driver work on a run.

On one machine a file lock decides, and ends with its process. A network file system may not share locks, so the
file also names its holder, who touches it every few seconds; another machine's claim counts until it expires.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from uni_agent.errors import BadInput
from uni_agent.results import layout

EXPIRY = 60
HEARTBEAT = 5


class Claim:
    def __init__(self, log_dir: Path, run_id: str, on_lost: Callable[[str], object] = lambda cause: None) -> None:
        self._path = log_dir / f"{run_id}.lock"
        self._log_dir = log_dir
        self._run_id = run_id
        self._on_lost = on_lost  # called on another thread, with what `why_lost` says
        self._holder = f"{socket.gethostname()} {os.getpid()}\n"
        self._released = threading.Event()
        self._fd = -1

    def __enter__(self) -> Self:
        holder = ""
        for _ in range(5):  # a reader may hold the lock for a moment, or the last holder be leaving
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o644)
            holder = _live_holder(self._fd, fcntl.LOCK_EX)
            if not holder and self._is_the_file():
                os.ftruncate(self._fd, 0)
                os.pwrite(self._fd, self._holder.encode(), 0)
                threading.Thread(target=self._keep, daemon=True).start()
                return self
            os.close(self._fd)
            time.sleep(0.05)
        raise BadInput(
            f"run '{self._run_id}' is in use by {holder}. Stop that driver, or choose another --run-id. "
            f"The lock of a driver that died on another machine expires after {EXPIRY} s."
        )

    def __exit__(self, *exc_info: object) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            if not self.why_lost():
                self._path.unlink()
        os.close(self._fd)

    def _is_the_file(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._fd), self._path.stat())
        except FileNotFoundError:
            return False

    def why_lost(self) -> str | None:
        """Why this driver no longer holds the run, or None if it does."""
        try:
            ours = self._path.read_text(errors="replace") == self._holder
        except (FileNotFoundError, NotADirectoryError):
            if (self._log_dir / f"{self._run_id}{layout.JOURNAL_SUFFIX}").exists():
                return f"the run's lock file {self._path} was deleted, so another driver may have taken over"
            return f"the log folder {self._log_dir} was deleted, moved or emptied, and the run's journal with it"
        except OSError:  # while a file server is away, no one else can take the claim either
            return None
        return None if ours else "another driver has taken over this run"

    def _keep(self) -> None:
        while not self._released.wait(HEARTBEAT):
            if (cause := self.why_lost()) and not self._released.is_set():
                self._on_lost(cause)
                return
            with contextlib.suppress(OSError):
                os.utime(self._path)


def is_live(log_dir: Path, run_id: str) -> bool:
    try:
        with open(log_dir / f"{run_id}.lock", "rb") as file:
            return bool(_live_holder(file.fileno(), fcntl.LOCK_SH))
    except OSError:
        return False


def _live_holder(fd: int, mode: int) -> str:
    """Try to lock the file, and describe who else holds the claim; "" if nobody does."""
    locked: bool | None = True
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        locked = False
    except OSError:  # this file system has no locks
        locked = None
    host, _, pid = os.pread(fd, 512, 0).decode(errors="replace").strip().rpartition(" ")
    if host and host != socket.gethostname():
        live = time.time() - os.fstat(fd).st_mtime < EXPIRY
    else:
        live = _exists(pid) if locked is None else not locked
    return (f"process {pid} on {host}" if host else "another driver") if live else ""


def _exists(pid: str) -> bool:
    try:
        os.kill(int(pid), 0)
    except (ValueError, ProcessLookupError):
        return False
    except PermissionError:
        pass
    return True
