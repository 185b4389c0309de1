"""Coordination between sandboxes: shared locks and semaphores, and work that is done once for all of them.

A process may run several event loops, at once or one after another, and a loop may run for days. So nothing here is
shared between loops, keeps a closed loop alive, or grows without a bound.
"""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
MAX_RESULTS = 4096

_in_use: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_results: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """One object for all callers on this event loop, such as a lock. It is dropped when nobody refers to it."""
    key = asyncio.get_running_loop(), key
    found: T | None = _in_use.get(key)
    if found is None:
        found = _in_use[key] = make()
    return found


async def once(key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
    """The result of `work`, which is remembered. Callers take turns until one of them succeeds."""
    results = _results.setdefault(asyncio.get_running_loop(), {})
    async with shared(("once", key), asyncio.Lock):
        result: T = results.pop(key) if key in results else await work()
        results[key] = result  # last in the order, so the least recently used goes first
    if len(results) > MAX_RESULTS:
        del results[next(iter(results))]
    return result


def forget(key: Hashable) -> None:
    """Make the next `once(key, ...)` do its work again."""
    _results.get(asyncio.get_running_loop(), {}).pop(key, None)


@contextlib.asynccontextmanager
async def file_lock(path: Path) -> AsyncIterator[None]:
    """A lock between the processes of this machine."""
    from filelock import AsyncFileLock

    async with await AsyncFileLock(path, run_in_executor=False).acquire(poll_interval=0.2):
        yield
