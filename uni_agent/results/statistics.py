"""The statistics of runs. The task, not the rollout, is the unit. docs/reading-runs.md describes each method."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Z = 1.959964
# Past either of these, a p-value comes from the normal curve.
EXACT_TERMS = 200
EXACT_STEPS = 500_000


def interval(rates: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of per-task rates: Wilson's, at the effective sample size.

    A task whose rollouts all agree counts as one trial, so with one rollout per task this is Wilson's own.
    """
    tasks = len(rates)
    if not tasks:
        return 0.0, 1.0
    mean = math.fsum(rates) / tasks
    # The variance of the rates, as a share of the most that their mean allows. Imagined tasks, half never solved
    # and half always, keep it from coming out too small when tasks or successes are few.
    padded = (mean * tasks + Z * Z / 2) / (tasks + Z * Z)
    share = 1 - math.fsum(rate * (1 - rate) for rate in rates) / ((tasks + Z * Z) * padded * (1 - padded))
    pull = Z * Z * share / tasks
    centre = (mean + pull / 2) / (1 + pull)
    half = math.sqrt(pull * mean * (1 - mean) + pull * pull / 4) / (1 + pull)
    return max(0.0, min(centre - half, mean)), min(1.0, max(centre + half, mean))


def pass_at_k(resolved_per_task: Sequence[int], n: int) -> dict[str, float]:
    """The unbiased estimate for each k from 1 to n: the mean over tasks of 1 - C(n - resolved, k) / C(n, k)."""
    passing = [0.0] * n
    for resolved, tasks in Counter(resolved_per_task).items():
        all_fail = 1.0
        for drawn in range(n):
            all_fail *= max(0, n - resolved - drawn) / (n - drawn)
            passing[drawn] += tasks * (1 - all_fail)
    passing[0] = sum(resolved_per_task) / n  # the same, but equal to the resolve rate in every digit
    return {str(k): total / len(resolved_per_task) for k, total in enumerate(passing, 1)}


class Pair(NamedTuple):
    """One task in two runs. Each has at least one rollout with a verdict."""

    resolved_a: int
    graded_a: int
    resolved_b: int
    graded_b: int

    @property
    def difference(self) -> float:
        return self.resolved_b / self.graded_b - self.resolved_a / self.graded_a


def paired_difference(pairs: Sequence[Pair]) -> tuple[float, float, float]:
    """The mean of B's rate minus A's, and its 95% interval: Wald's, with one imagined task gained and one lost."""
    differences = [pair.difference for pair in pairs]
    total, padded = math.fsum(differences), len(pairs) + 2
    mean, centre = total / len(pairs), total / padded
    half = Z * math.sqrt(((math.fsum(each * each for each in differences) + 2) / padded - centre * centre) / padded)
    return mean, max(-1.0, min(centre - half, mean)), min(1.0, max(centre + half, mean))


def paired_p_value(pairs: Sequence[Pair]) -> float:
    """A two-sided permutation test that swaps the runs within each task. With one rollout each it is McNemar's."""
    unit = math.lcm(*(count for pair in pairs for count in (pair.graded_a, pair.graded_b)))
    differences = [_whole_difference(pair, unit) for pair in pairs]
    p_value = _tail(sum(differences), [{each: 0.5, -each: 0.5} for each in differences if each])
    if all(pair.graded_a == pair.graded_b for pair in pairs):
        return p_value
    # One rollout and eight cannot be swapped: even equal runs give lopsided differences. Dealing each task's
    # verdicts out afresh is exact there, so a difference has to pass that test too.
    deals = {pair: _dealt(pair, unit) for pair in set(pairs)}
    return max(p_value, _tail(sum(differences), [deals[pair] for pair in pairs]))


def _whole_difference(pair: Pair, unit: int) -> int:
    return pair.resolved_b * (unit // pair.graded_b) - pair.resolved_a * (unit // pair.graded_a)


def _dealt(pair: Pair, unit: int) -> dict[int, float]:
    """The chance of each difference, when the task's verdicts are dealt to the two runs at random."""
    resolved, size_a, size_b = pair.resolved_a + pair.resolved_b, pair.graded_a, pair.graded_b
    deals = math.comb(size_a + size_b, resolved)
    return {
        _whole_difference(Pair(a, size_a, resolved - a, size_b), unit): (
            math.comb(size_a, a) * math.comb(size_b, resolved - a) / deals
        )
        for a in range(max(0, resolved - size_b), min(size_a, resolved) + 1)
    }


def _tail(observed: int, terms: Sequence[Mapping[int, float]]) -> float:
    """The chance that a sum of independent terms, each with mean 0, is as far from 0 as `observed`."""
    if not observed:
        return 1.0
    terms = [term for term in terms if len(term) > 1]
    sums: Mapping[int, float] = {0: 1.0}
    steps = 0
    for term in terms:
        steps += len(sums) * len(term)
        if len(terms) > EXACT_TERMS or steps > EXACT_STEPS:
            return _normal_tail(observed, terms)
        added: defaultdict[int, float] = defaultdict(float)
        for value, chance in term.items():
            for total, weight in sums.items():
                added[total + value] += weight * chance
        sums = added
    return min(1.0, math.fsum(weight for total, weight in sums.items() if abs(total) >= abs(observed)))


def _normal_tail(observed: int, terms: Sequence[Mapping[int, float]]) -> float:
    spacing = math.gcd(*(value - min(term) for term in terms for value in term))
    # In units of `observed`, since whole numbers here can be too large for a float.
    variance = math.fsum((value / observed) ** 2 * chance for term in terms for value, chance in term.items())
    return math.erfc(max(0.0, 1 - spacing / abs(observed) / 2) / math.sqrt(2 * variance))
