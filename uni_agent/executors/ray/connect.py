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
from collections.abc import AsyncIterator
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from uni_agent.batch.progress import say
from uni_agent.errors import BadInput
from uni_agent.executors.ray import in_ray_job

STARTS = 3
LEAST_CPUS = 32  # only bookkeeping, but TransferQueue and verl wait in silence when theirs do not fit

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
    """Have Ray ready inside the block. A Ray that is initialised already is used, and left, as it is.

    Otherwise this joins the cluster of RAY_ADDRESS or of this machine's `ray start`, or else starts a private Ray that
    ends with the block. With `actor_logs`, what actors print is shown here.
    """
    async with contextlib.AsyncExitStack() as stack:
        for left in reversed(range(STARTS)):
            try:
                await stack.enter_async_context(_held(actor_logs))
                break
            except _NoStart:
                if not left:
                    raise
                say("Ray did not start; trying again")
        yield


class _NoStart(BadInput):
    """A private Ray failed. On a busy machine its parts time out waiting for each other, and another try may do."""


@contextlib.asynccontextmanager
async def _held(actor_logs: bool) -> AsyncIterator[None]:
    ready: concurrent.futures.Future[None] = concurrent.futures.Future()
    leave = threading.Event()
    thread = threading.Thread(target=_hold, args=(ready, leave, actor_logs), name="ray", daemon=True)
    thread.start()
    try:
        await asyncio.shield(asyncio.wrap_future(ready))
        yield
    finally:
        leave.set()
        await asyncio.to_thread(thread.join, 60)


def _hold(ready: concurrent.futures.Future[None], leave: threading.Event, actor_logs: bool) -> None:
    """Ray's processes die with the thread that started them, and on the main thread Ray takes over SIGTERM."""
    with contextlib.ExitStack() as stack:
        try:
            _initialise(stack, actor_logs)
        except Exception as error:  # noqa: BLE001 - raised again in the thread that waits
            ready.set_exception(error)
        else:
            ready.set_result(None)
            leave.wait()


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
        # With no dashboard, this server's one job is to ask the clouds' metadata addresses where it is.
        with mock.patch("ray._private.node.Node.start_api_server", create=True):
            ray.init("local", num_cpus=max(os.cpu_count() or 1, LEAST_CPUS), include_dashboard=False, **quiet)
    except Exception as error:  # noqa: BLE001 - Ray raises bare Exceptions here
        problem, doing = (BadInput, f"join Ray at {address}") if address else (_NoStart, "start Ray")
        raise problem(f"cannot {doing}: {error}\nMend that, or run without Ray: --workers 0.") from None


def _address() -> str | None:
    """Ray itself would try a dead address for many minutes."""
    if address := os.environ.get("RAY_ADDRESS"):
        if "://" in address:
            raise BadInput(
                "RAY_ADDRESS is a URL, and a run must start on a node of its cluster. Send it there with "
                "`ray job submit`, or unset RAY_ADDRESS."
            )
        if address not in ("auto", "local") and not in_ray_job() and not _answers(address):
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
