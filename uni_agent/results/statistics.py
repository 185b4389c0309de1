"""The statistics of a run. The task, not the rollout, is the unit."""

from __future__ import annotations

import math
from collections.abc import Sequence

Z = 1.959964


def interval(rates: Sequence[float]) -> tuple[float, float]:
    """Wilson's 95% interval for the mean of per-task rates."""
    tasks = len(rates)
    if not tasks:
        return 0.0, 1.0
    mean = sum(rates) / tasks
    centre = (mean + Z * Z / (2 * tasks)) / (1 + Z * Z / tasks)
    half = Z * math.sqrt(mean * (1 - mean) / tasks + Z * Z / (4 * tasks * tasks)) / (1 + Z * Z / tasks)
    return max(0.0, min(centre - half, mean)), min(1.0, max(centre + half, mean))


def pass_at_k(resolved_per_task: Sequence[int], n: int) -> dict[str, float]:
    """The unbiased estimate for each k from 1 to n."""
    return {
        str(k): sum(1 - math.comb(n - c, k) / math.comb(n, k) for c in resolved_per_task) / len(resolved_per_task)
        for k in range(1, n + 1)
    }
