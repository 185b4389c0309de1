import itertools
import math
import random

import pytest

from benchmarks.statistics_coverage import POPULATIONS, comparisons, coverage
from uni_agent.results import statistics
from uni_agent.results.statistics import Pair


def changes(gained, lost, same=0):
    return [Pair(0, 1, 1, 1)] * gained + [Pair(1, 1, 0, 1)] * lost + [Pair(1, 1, 1, 1)] * same


@pytest.mark.parametrize(("resolved", "tasks", "ends"), [(5, 10, (0.2366, 0.7634)), (0, 20, (0, 0.1611))])
def test_with_one_rollout_the_interval_is_wilsons(resolved, tasks, ends):
    assert statistics.interval([1] * resolved + [0] * (tasks - resolved)) == pytest.approx(ends, abs=1e-4)


def test_more_rollouts_narrow_the_interval_only_where_they_disagree():
    assert coverage("all alike", 100, 8, 20)[1] < 0.5 * coverage("all alike", 100, 1, 20)[1]
    assert statistics.interval([8 / 8] * 50 + [0 / 8] * 50) == pytest.approx((0.4038, 0.5962), abs=1e-4)


@pytest.mark.parametrize("rates", [[], [0], [1], [0.5], [0.5] * 1000, [1] * 1000, [0] * 999 + [1 / 8]])
def test_the_interval_is_never_a_point_and_holds_the_rate(rates):
    low, high = statistics.interval(rates)
    assert 0 <= low <= sum(rates) / max(1, len(rates)) <= high <= 1
    assert high - low > 0.001


@pytest.mark.parametrize("population", POPULATIONS)
def test_the_interval_covers_the_truth(population):
    assert coverage(population, 30, 4, 600)[0] >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "n"), [(10, 8), (100, 1), (100, 8)])
def test_the_interval_covers_the_truth_at_other_sizes_and_is_not_too_wide(tasks, n):
    covered = [coverage(population, tasks, n, 600)[0] for population in POPULATIONS]
    # Counts are whole numbers, so the coverage swings about 95%. Each simulated figure is itself good to 2 points.
    assert min(covered) >= 0.92
    assert sum(covered) / len(covered) >= 0.94
    assert tasks < 100 or max(covered) <= 0.99


def test_pass_at_k_is_the_mean_over_all_choices_of_k_rollouts():
    resolved, n = [0, 1, 1, 3, 6], 6
    for k, estimate in statistics.pass_at_k(resolved, n).items():
        passes = [min(chosen) < count for count in resolved for chosen in itertools.combinations(range(n), int(k))]
        assert estimate == pytest.approx(sum(passes) / len(passes))
    assert list(statistics.pass_at_k([1], 2000).values())[999] == pytest.approx(0.5)


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (3, 3), (5, 0), (6, 0), (2, 12), (90, 64), (420, 360)])
def test_with_one_rollout_the_test_is_mcnemars(gained, lost):
    exact = 2 * sum(math.comb(gained + lost, k) for k in range(min(gained, lost) + 1)) / 2 ** (gained + lost)
    tolerance = 1e-9 if gained + lost <= statistics.EXACT_TERMS else 1e-2
    assert statistics.paired_p_value(changes(gained, lost, same=7)) == pytest.approx(min(1, exact), rel=tolerance)


def test_the_p_value_is_that_of_trying_every_swap():
    rng = random.Random(1)
    pairs = [Pair(rng.randrange(4), 4, rng.randrange(5), 4) for _ in range(10)]
    differences = [pair.difference for pair in pairs]
    sums = [sum(signed) for signed in itertools.product(*((each, -each) for each in differences))]
    far = sum(abs(total) >= abs(sum(differences)) for total in sums)
    assert statistics.paired_p_value(pairs) == pytest.approx(far / len(sums))


def test_many_rollouts_of_one_task_prove_nothing():
    assert statistics.paired_p_value([Pair(0, 64, 64, 64), *[Pair(3, 64, 3, 64)] * 20]) == 1


def test_every_size_of_task_in_one_comparison():
    assert 0 < statistics.paired_p_value([Pair(size // 2, size, 1, 2) for size in range(2, 300)]) <= 1


@pytest.mark.parametrize("pairs", [changes(1, 0), changes(0, 500), changes(0, 0, 500)])
def test_the_interval_of_a_difference_holds_it(pairs):
    delta, low, high = statistics.paired_difference(pairs)
    assert -1 <= low <= delta <= high <= 1
    assert high > low


@pytest.mark.parametrize(("population", "n_a", "n_b"), [("even", 1, 1), ("easy or hard", 4, 4), ("mostly hard", 1, 8)])
def test_equal_runs_are_called_different_at_most_one_time_in_twenty(population, n_a, n_b):
    different, covered = comparisons(population, 20, n_a, n_b, 600)
    assert different <= 0.05
    assert covered >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "n_a", "n_b"), [(100, 1, 1), (40, 4, 4), (15, 1, 8)])
def test_equal_runs_at_other_sizes(tasks, n_a, n_b):
    different = [comparisons(population, tasks, n_a, n_b, 300)[0] for population in POPULATIONS]
    assert sum(different) / len(different) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("population", POPULATIONS)
def test_one_rollout_against_eight_on_500_tasks_with_no_sampling_error(population):
    """In equal runs, A's verdict is any of a task's nine. So the chance of each score of A can be worked out."""
    rng, draw = random.Random(0), POPULATIONS[population][1]
    chances = [draw(rng) for _ in range(500)]
    totals = sorted((sum(rng.random() < each for _ in range(9)) for each in chances), reverse=True)
    scores = [1.0]
    for total in totals:
        scores = [
            (same * (9 - total) + less * total) / 9 for same, less in zip([*scores, 0], [0, *scores], strict=True)
        ]

    def differs(score):  # A resolves the easiest tasks, which gives the smallest p that its score can have
        pairs = [Pair(int(at < score), 1, total - (at < score), 8) for at, total in enumerate(totals)]
        return statistics.paired_p_value(pairs) < 0.05

    assert 0.02 < sum(chance for score, chance in enumerate(scores) if chance < 1e-4 or differs(score)) <= 0.05


def test_a_planted_difference_is_found_and_covered():
    different, covered = comparisons("even", 200, 1, 1, 100, gain=0.35)
    assert different >= 0.9
    assert covered >= 0.9
