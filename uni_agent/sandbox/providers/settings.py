"""The numbers that providers read from the environment."""

from __future__ import annotations

import contextlib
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


def image_budget_gb() -> float | None:
    """The disk space for the images that we pulled, if the user has set it."""
    if not (text := os.environ.get("UNI_AGENT_IMAGE_BUDGET_GB")):
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e12:
            return float(text)
    raise BadInput("UNI_AGENT_IMAGE_BUDGET_GB must be a number of gigabytes above 0, such as 200. Correct or unset it.")


def pulls_missing_images() -> bool:
    """Whether the local provider pulls an image that a sandbox needs."""
    policy = os.environ.get("UNI_AGENT_PULL_POLICY") or "missing"
    if policy not in ("missing", "never"):
        raise BadInput("UNI_AGENT_PULL_POLICY must be 'missing' or 'never'. Correct it, or unset it for 'missing'.")
    return policy == "missing"
