"""Join a Ray cluster, or start a private one."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import socket
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from uni_agent.errors import BadInput

log = logging.getLogger("uni_agent")
STARTS = 3
MIN_CPUS = 32  # only bookkeeping, but TransferQueue and verl wait in silence when theirs do not fit

# Ray reads some of these when it is imported. What the user has set stands.
ALWAYS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would take SIGTERM from us
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # use loopback, on Linux too
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_worker_prestart": "0",  # one idle process for each declared CPU
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # sandboxes inherit it
}


@contextlib.asynccontextmanager
async def connect(*, actor_logs: bool = False) -> AsyncIterator[None]:
    """Have Ray ready inside the block. A Ray that the program has initialised itself is used, and left, as it is.

    Otherwise this joins the cluster of RAY_ADDRESS or of this machine's `ray start`, or else starts a private Ray.
    Blocks that overlap share it, and it ends with the last of them. With `actor_logs`, what actors print is shown here.
    """
    with _lock:
        if not _connections or not _connections[-1].users:
            _connections[:] = [_Connection(actor_logs, *_connections)]
        connection = _connections[-1]
        connection.users += 1
    try:
        await asyncio.shield(asyncio.wrap_future(connection.ready))
        yield
    finally:
        with _lock:
            connection.users -= 1
            last = not connection.users
        if last:
            connection.unused.set()
            await asyncio.to_thread(connection.join, 60)


class _NoStart(BadInput):
    """A private Ray failed. On a busy machine its parts time out waiting for each other, and another try may do."""


class _Connection(threading.Thread):
    """Ray's processes die with the thread that started them, and on the main thread Ray takes over SIGTERM."""

    def __init__(self, actor_logs: bool, previous: _Connection | None = None) -> None:
        super().__init__(target=self._hold, args=(actor_logs, previous), name="ray", daemon=True)
        self.users = 0
        self.ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.unused = threading.Event()
        self.start()

    def _hold(self, actor_logs: bool, previous: _Connection | None) -> None:
        if previous:
            previous.join()  # it may still be shutting Ray down
        for tries_left in reversed(range(STARTS)):
            with contextlib.ExitStack() as stack:
                try:
                    _initialise(stack, actor_logs)
                except Exception as error:  # noqa: BLE001 - raised again in the thread that waits
                    if isinstance(error, _NoStart) and tries_left and not self.unused.is_set():
                        log.warning("Ray did not start; trying again")
                        continue
                    self.ready.set_exception(error)
                else:
                    self.ready.set_result(None)
                    self.unused.wait()
                return


_lock = threading.Lock()
_connections: list[_Connection] = []  # the latest only. A process has one Ray, however many services it has


def _initialise(stack: contextlib.ExitStack, actor_logs: bool) -> None:
    if (loaded := sys.modules.get("ray")) and loaded.is_initialized():
        return
    address = _address()
    settings = {**ALWAYS, **({} if address else PRIVATE)}
    for name in settings.keys() - os.environ.keys():
        os.environ[name] = settings[name]
        stack.callback(os.environ.pop, name, None)
    import ray

    stack.callback(ray.shutdown)
    quiet = {"logging_level": logging.ERROR, "log_to_driver": actor_logs}
    try:
        if address:
            ray.init(address, **quiet)
            return
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        with _without_api_server():
            ray.init("local", num_cpus=max(os.cpu_count() or 1, MIN_CPUS), include_dashboard=False, **quiet)
    except Exception as error:  # noqa: BLE001 - Ray raises bare Exceptions here
        problem, doing = (BadInput, f"join Ray at {address}") if address else (_NoStart, "start Ray")
        raise problem(f"cannot {doing}: {error}\nFix that, or run without Ray: --workers 0.") from None


@contextlib.contextmanager
def _without_api_server() -> Iterator[None]:
    """Keep Ray from starting its API server, whose one job with no dashboard is to ask cloud metadata addresses.

    It asks even with usage statistics off, and Ray has no setting against that. If Ray renames this method, the start
    fails here, before any such request.
    """
    from ray._private.node import Node

    start, Node.start_api_server = Node.start_api_server, lambda *_, **__: None
    try:
        yield
    finally:
        Node.start_api_server = start


def _address() -> str | None:
    """Ray itself would try a dead address for many minutes."""
    if address := os.environ.get("RAY_ADDRESS"):
        if "://" in address:
            raise BadInput(
                "RAY_ADDRESS is a URL, and a run must start on a node of its cluster. Send it there with "
                "`ray job submit`, or unset RAY_ADDRESS."
            )
        if address not in ("auto", "local") and not _answers(address):
            raise BadInput(f"no Ray answers at RAY_ADDRESS, {address}. Start it, or unset RAY_ADDRESS.")
        return None if address == "local" else address
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        address = Path(folder, "ray", "ray_current_cluster").read_text().strip()
    except OSError:
        return None
    return address if _answers(address) else None


def _answers(address: str) -> bool:
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 6379), timeout=10).close()
    except (OSError, ValueError):
        return False
    return True
