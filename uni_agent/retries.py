"""Back-off between the tries of anything that may fail for a while. tenacity is imported at the first failure."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from uni_agent.errors import Fault

T = TypeVar("T")


def backoff(failures: int, first: float = 0.5, most: float = 30) -> float:
    """Seconds to wait after this many failures in a row: about `first`, doubling up to `most`, with jitter."""
    import tenacity  # it takes 15 ms, which a run without failures need not spend

    state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
    state.attempt_number = failures
    pause = tenacity.wait_exponential(multiplier=first, max=most)(state)
    return tenacity.wait_random(0.75 * pause, 1.25 * pause)(state)


def may_pass(error: Exception) -> bool:
    """Whether an error is a fault of a kind that is worth another try."""
    return isinstance(error, Fault) and error.policy.retry


async def retry(
    work: Callable[[], Awaitable[T]],
    *,
    tries: int,
    when: Callable[[Exception], bool] = may_pass,
    first: float = 0.5,
    most: float = 30,
    on_retry: Callable[[Exception, float], None] = lambda _error, _pause: None,
) -> T:
    """Await `work()` up to `tries` times, with a back-off after each error that `when` accepts. The last is raised."""
    for failures in range(1, tries):
        try:
            return await work()
        except Exception as error:
            if not when(error):
                raise
            pause = backoff(failures, first, most)
            on_retry(error, pause)
        await asyncio.sleep(pause)
    return await work()
