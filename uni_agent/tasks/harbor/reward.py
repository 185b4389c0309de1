"""Harbor's rules for the reward that tests write. Each function raises ValueError for one that cannot be read."""

from __future__ import annotations

import contextlib
import json
import math

MAX_SIZE = 1 << 20


def rewards_in(name: str, data: bytes) -> dict[str, float]:
    """The named numbers of reward.json or reward.txt."""
    if not data.strip():
        raise ValueError(f"{name} is empty")
    with contextlib.suppress(ValueError, OverflowError, RecursionError):
        found = json.loads(data) if name.endswith(".json") else {"reward": float(data)}
        numbers = isinstance(found, dict) and all(isinstance(value, int | float) for value in found.values())
        if numbers and all(map(math.isfinite, found.values())):
            return {key.encode(errors="replace").decode(): float(value) for key, value in found.items()}
    wanted = "an object of finite numbers" if name.endswith(".json") else "one finite number"
    raise ValueError(f"{name} must hold {wanted}, and holds {data[:100].decode(errors='replace')!r}")


def deciding(rewards: dict[str, float]) -> float:
    if "reward" in rewards:
        return rewards["reward"]
    if len(rewards) == 1:
        return next(iter(rewards.values()))
    raise ValueError(f"reward.json has no key 'reward' to decide among {list(rewards)!r:.200}")
