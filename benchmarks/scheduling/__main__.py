"""Scheduling against no scheduling and against the best fixed concurrency, in simulated time. It takes six minutes."""

from benchmarks.scheduling.simulation import Simulation
from benchmarks.scheduling.workloads import WORKLOADS

SEEDS = (1, 2)  # the policy's constants were chosen on seed 0


def best_fixed(workload, plans, cache):
    """Try every second concurrency for each replica's share, until the cache has clearly overflowed."""
    best = None
    for concurrency in range(len(plans) // 10, len(plans), len(plans) // 64):
        outcome = Simulation(workload, plans, cache, concurrency).run()
        if not best or outcome.seconds < best[1].seconds:
            best = concurrency, outcome
        elif outcome.seconds > 1.5 * best[1].seconds:
            break
    return best


def main():
    print(f"{'':36}{'seed':>5}{'off':>14}{'best fixed':>21}{'scheduled':>14}{'over off':>10}{'of best':>9}")
    for workload in WORKLOADS:
        for seed in SEEDS:
            plans = workload.plans(seed)
            cache = workload.cache_tokens(plans)
            off, ours = (Simulation(workload, plans, cache, scheduled=each).run() for each in (False, True))
            concurrency, fixed = best_fixed(workload, plans, cache)
            cells = [f"{each.seconds:6.0f} s {each.hit_rate:4.0%}" for each in (off, fixed, ours)]
            ratios = f"{off.seconds / ours.seconds:9.1f}x{ours.seconds / fixed.seconds:9.2f}"
            print(f"{workload.name:36}{seed:5} {cells[0]} {cells[1]} at {concurrency:3} {cells[2]}{ratios}", flush=True)


main()
