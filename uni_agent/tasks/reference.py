"""Cache what a task's reference solution shows about an instance.

A task runs its reference solution in a fresh sandbox to tell a broken instance from broken work. All rollouts of the
instance then share the finding.
"""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import time
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from uni_agent import retries
from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import SandboxSpec
from uni_agent.tasks.base import Task

MAX_ENTRIES = 16384
RECENT = 600  # seconds for which to trust a finding that an outage or its end could change

Finding = TypeVar("Finding")


class _Cache:
    def __init__(self) -> None:
        self.findings: OrderedDict[bytes, tuple[float, Any]] = OrderedDict()
        self.locks: weakref.WeakValueDictionary[bytes, asyncio.Lock] = weakref.WeakValueDictionary()


# A lock belongs to one event loop. This also lets each `uni_agent.run` of a process look at its images anew.
_caches: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Cache] = weakref.WeakKeyDictionary()


async def cached(
    task: Task[Any], spec: SandboxSpec, run: Callable[[], Awaitable[Finding]], max_age: Callable[[Finding], float]
) -> Finding:
    """What `run` finds for this instance in this kind of sandbox. Callers who ask at the same time share one run.

    `max_age` gives the seconds for which an earlier finding will do. If the run itself keeps failing, the fault is
    `grading_failed`, so that the agent never gets another attempt from it.
    """
    cache = _caches.setdefault(asyncio.get_running_loop(), _Cache())
    key, asked = _key(task, spec), time.monotonic()
    async with cache.locks.setdefault(key, asyncio.Lock()):
        entry: tuple[float, Finding] | None = cache.findings.get(key)
        if entry is None or asked - entry[0] > max_age(entry[1]):
            finding = await _run_with_retries(run)
            entry = cache.findings[key] = time.monotonic(), finding
        cache.findings.move_to_end(key)
        if len(cache.findings) > MAX_ENTRIES:
            cache.findings.popitem(last=False)
        return entry[1]


def _key(task: Task[Any], spec: SandboxSpec) -> bytes:
    # The build context comes from the metadata, and the lifetime does not change a result.
    parts = type(task), task.metadata.model_dump(), task.options, dataclasses.replace(spec, build=None, lifetime=0)
    return hashlib.sha256(ascii(parts).encode()).digest()


async def _run_with_retries(run: Callable[[], Awaitable[Finding]]) -> Finding:
    try:
        return await retries.retry(run, tries=3)
    except Fault as fault:
        if fault.policy.halts:
            raise
        raise Fault(Kind.GRADING_FAILED, f"cannot run the reference solution: {fault}") from None
