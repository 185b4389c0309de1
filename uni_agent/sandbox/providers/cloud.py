"""What the providers in a cloud share: extras, credentials, and limits on starting sandboxes."""

from __future__ import annotations

import asyncio
import importlib.util
import math
import os
import re

from uni_agent.errors import BadInput
from uni_agent.sandbox.provider import SandboxSpec
from uni_agent.sandbox.providers.streams import shared

LONGEST_LIFE = 24 * 3600  # on both clouds
THROTTLE_PATIENCE = 6 * 3600  # a quota frees up as other rollouts end, which can take this long


def require_extra(module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise BadInput(
            f"the {extra} provider needs the `{extra}` extra. Install it: `pip install '.[{extra}]'` in the checkout."
        )


def credential(*names: str) -> str:
    """The first of these variables that is set, or "". A placeholder counts only if nothing better is set."""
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


def _setting(name: str, default: float) -> float:
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = 0
    if not 0 < value < math.inf:
        raise BadInput(f"{name} must be a number above 0. Mend it, or unset it for {default:g}.")
    return value


def startup_timeout() -> float:
    return _setting("SANDBOX_STARTUP_TIMEOUT", 600)


def startup_concurrency() -> int:
    return math.ceil(_setting("SANDBOX_STARTUP_CONCURRENCY", 64))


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


async def pace(key: str, per_second: float) -> None:
    """Return to one caller at a time, `per_second` times a second at most."""
    loop = asyncio.get_running_loop()
    last = shared((key, "last"), lambda: [-math.inf])
    async with shared((key, "pace"), asyncio.Lock):
        await asyncio.sleep(max(0, last[0] + 1 / per_second - loop.time()))
        last[0] = loop.time()
