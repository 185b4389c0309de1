"""Read the reward that a task's tests wrote, by Harbor's rules. An unreadable reward raises ValueError."""

from __future__ import annotations

import contextlib
import json
import math

from uni_agent.sandbox import FileError, Sandbox

MAX_SIZE = 1 << 20
Files = dict[str, bytes | FileError]  # the reward files that exist, the deciding one first


async def read_files(sandbox: Sandbox, folder: str) -> Files:
    found: Files = {}
    for name in ("reward.json", "reward.txt"):
        try:
            found[name] = await sandbox.read_file(f"{folder}/{name}", limit=MAX_SIZE, user="")
        except FileError as error:
            if error.problem != "missing":
                found[name] = error
    return found


def rewards_of(files: Files) -> dict[str, float]:
    if not files:
        raise ValueError("the tests wrote neither reward.json nor reward.txt")
    name, data = next(iter(files.items()))
    if isinstance(data, FileError):
        raise ValueError(str(data))
    return rewards_in(name, data)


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
