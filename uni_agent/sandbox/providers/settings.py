"""The numbers that providers read from the environment."""

from __future__ import annotations

import math
import os

from uni_agent.errors import BadInput


def _positive(name: str, default: float) -> float:
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = 0
    if not 0 < value < math.inf:
        raise BadInput(f"{name} must be a number above 0. Correct it, or unset it for {default:g}.")
    return value


def host_wait() -> float:
    """How many seconds a new sandbox may wait for the host to have memory and disk."""
    return _positive("UNI_AGENT_HOST_WAIT", 600)


def startup_timeout() -> float:
    return _positive("SANDBOX_STARTUP_TIMEOUT", 600)


def startup_concurrency() -> int:
    return math.ceil(_positive("SANDBOX_STARTUP_CONCURRENCY", 64))
