"""What the cloud providers share: optional SDKs, credentials, throttling, and limits on starting sandboxes."""

from __future__ import annotations

import asyncio
import importlib.util
import logging
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from uni_agent.errors import BadInput, Fault
from uni_agent.retries import retry
from uni_agent.sandbox.provider import SandboxSpec
from uni_agent.sandbox.providers.settings import startup_concurrency, startup_timeout
from uni_agent.sandbox.sharing import shared

LONGEST_LIFE = 24 * 3600  # on both clouds
THROTTLED_TRIES = 720  # 30 s apart, so 6 hours: a quota frees up as other rollouts end, which can take that long
T = TypeVar("T")

log = logging.getLogger("uni_agent.sandbox")


class Throttled(Fault):
    """The cloud asks us to try again later."""


async def while_throttled(work: Callable[[], Awaitable[T]]) -> T:
    """Do `work`, and repeat it with a back-off for as long as it is throttled."""
    return await retry(work, tries=THROTTLED_TRIES, when=lambda error: isinstance(error, Throttled), first=0.25)


def require_extra(module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise BadInput(f"the {extra} provider needs the `{extra}` extra. Install it: pip install 'uni-agent[{extra}]'.")


def credential(*names: str) -> str:
    """The value of the first of these variables that is set, or "". A <placeholder> is skipped, or else refused."""
    given = {name: value for name in names if (value := os.environ.get(name, "").strip())}
    for value in given.values():
        if not re.search(r"<.*>", value):
            return value
    if given:
        raise BadInput(
            f"{next(iter(given))} still holds a <placeholder>. Put the real value in the environment, "
            "or in runtime_env.yaml for a Ray job."
        )
    return ""


def startup_slot() -> asyncio.Semaphore:
    size = startup_concurrency()
    return shared(("startup slots", size), lambda: asyncio.Semaphore(size))


def check_limits(spec: SandboxSpec) -> None:
    startup_timeout()
    startup_concurrency()
    if spec.lifetime > LONGEST_LIFE:
        raise BadInput(
            f"a {spec.provider} sandbox lives {LONGEST_LIFE} s at most, and this one needs {spec.lifetime:.0f} s. "
            "Lower sandbox.runtime_timeout, or agent.run_timeout and eval_timeout."
        )


def warn_of_unused_limits(spec: SandboxSpec) -> None:
    if spec.options.pids or spec.options.disk_gb:
        log.warning("sandbox_kwargs.pids and disk_gb have no effect on %s, which sets its own limits.", spec.provider)


class RateLimiter:
    """Spaces out the requests of all event loops in this process, since they share one account's quota."""

    def __init__(self) -> None:
        self._next = 0.0
        self._lock = threading.Lock()

    async def wait(self, per_second: float) -> None:
        with self._lock:
            turn = max(self._next, time.monotonic())
            self._next = turn + 1 / per_second
        await asyncio.sleep(turn - time.monotonic())
