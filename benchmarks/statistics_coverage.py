"""Seeded simulation of the statistics: how often the intervals hold the truth, and how often equal runs differ.

python benchmarks/statistics_coverage.py [TRIALS]
"""

import itertools
import math
import random
import sys

from uni_agent.results import statistics

# How a task's chance of being resolved is drawn: its mean, and a function that draws it.
POPULATIONS = {
    "all alike": (0.5, lambda rng: 0.5),
    "even": (0.5, lambda rng: rng.random()),
    "easy or hard": (0.6, lambda rng: rng.betavariate(0.3, 0.2)),
    "mostly hard": (0.1, lambda rng: rng.betavariate(0.2, 1.8)),
    "a few certain": (0.0975, lambda rng: 1.0 if rng.random() < 0.05 else 0.05),
}


def resolved(rng, chance, n):
    return sum(rng.random() < chance for _ in range(n))


def coverage(population, tasks, n, trials):
    """The share of intervals that hold the true rate, and their mean width."""
    rng, (truth, draw) = random.Random(0), POPULATIONS[population]
    ends = [statistics.interval([resolved(rng, draw(rng), n) / n for _ in range(tasks)]) for _ in range(trials)]
    return sum(low <= truth <= high for low, high in ends) / trials, sum(high - low for low, high in ends) / trials


def comparisons(population, tasks, n_a, n_b, trials, gain=0.0):
    """The share of comparisons with p < 0.05, and of intervals that hold the true difference.

    B closes `gain` of the gap between A's chance on each task and certainty.
    """
    rng, (mean, draw) = random.Random(0), POPULATIONS[population]
    different = covered = 0
    for _ in range(trials):
        chances = [draw(rng) for _ in range(tasks)]
        pairs = [
            statistics.Pair(resolved(rng, each, n_a), n_a, resolved(rng, each + gain * (1 - each), n_b), n_b)
            for each in chances
        ]
        _, low, high = statistics.paired_difference(pairs)
        differences = [pair.difference for pair in pairs]
        if abs(sum(differences)) > math.hypot(*differences):  # within one standard error, p is far above 0.05
            different += statistics.paired_p_value(pairs) < 0.05
        covered += low <= gain * (1 - mean) <= high
    return different / trials, covered / trials


def main(trials):
    def span(values):
        return f"{min(values):.1%} to {max(values):.1%}"

    print("tasks, n: coverage of a run's interval | equal runs called different | coverage of a difference")
    for tasks, (n_a, n_b) in itertools.product((10, 50, 500), ((1, 1), (8, 8), (1, 8))):
        covered = [coverage(name, tasks, n_b, trials)[0] for name in POPULATIONS]
        count = trials if tasks < 500 else trials // 5
        # With many tasks and unequal n the rate is near its limit, and a few hundred trials cannot tell 4% from 7%.
        equal_count = trials * 5 if tasks == 500 and n_a != n_b else count
        equal = [comparisons(name, tasks, n_a, n_b, equal_count)[0] for name in POPULATIONS]
        unequal = [comparisons(name, tasks, n_a, n_b, count, gain=0.15)[1] for name in POPULATIONS]
        print(f"{tasks}, {n_a} against {n_b}: {span(covered)} | {span(equal)} | {span(unequal)}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
