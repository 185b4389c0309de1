"""The scheduling policy, in simulated time."""

import dataclasses

import pytest

from benchmarks.scheduling.simulation import Simulation
from benchmarks.scheduling.workloads import Workload
from uni_agent.service.scheduling.policy import Policy
from uni_agent.service.scheduling.replica import Entry, Replica, State

SMALL = Workload("small", rows=40)


def waiting(policy, name, tokens, *, row=None, prefix=0, now=0, **more):
    """A rollout whose sandbox is ready."""
    entry = Entry(name, row or name, "system", prefix, tokens, len(policy.entries) + now, **more)
    policy.add(entry)
    policy.ready(entry, now)
    return entry


def admitted(policy, now=0):
    policy.decide(now)
    return [sorted(replica.admitted) for replica in policy.replicas]


@pytest.mark.parametrize("changes", [{}, {"rows": 6, "n": 8, "replicas": 2}, {"lengths": "heavy", "tools": "mixed"}])
def test_an_overloaded_cache_keeps_its_hits(changes):
    workload = dataclasses.replace(SMALL, **changes)
    plans = workload.plans(5)
    off, on = (
        Simulation(workload, plans, workload.cache_tokens(plans), scheduled=each).run() for each in (False, True)
    )
    assert on.hit_rate > 0.85 > 0.6 > off.hit_rate and on.seconds < off.seconds / 1.4


def test_a_large_cache_holds_nobody():
    plans = SMALL.plans()
    off, on = (Simulation(SMALL, plans, 10**7, scheduled=each).run() for each in (False, True))
    assert on.seconds == pytest.approx(off.seconds, rel=0.02)


def test_shared_prompts_are_counted_once():
    apart, siblings, one_system = (Policy([Replica("r", 100_000)]) for _ in range(3))
    for number in range(8):
        waiting(apart, str(number), 30_000)
        waiting(siblings, str(number), 30_000, row="same")
        waiting(one_system, str(number), 100, prefix=30_000)
    assert [len(admitted(policy)[0]) for policy in (apart, siblings, one_system)] == [2, 8, 8]


def test_siblings_start_together_and_rows_go_where_there_is_room():
    policy = Policy([Replica("a", 10**6), Replica("b", 10**6)])
    for name in ("x1", "x2", "x3", "y1", "y2", "y3"):
        waiting(policy, name, 1000, row=name[0])
    assert admitted(policy) == [["x1", "x2", "x3"], ["y1", "y2", "y3"]]
    policy.replicas[0].up = False
    assert admitted(policy) == [[], ["x1", "x2", "x3", "y1", "y2", "y3"]]


def test_growth_holds_the_smallest_and_it_returns_to_its_replica():
    policy = Policy([Replica("a", 50_000)])
    entries = [waiting(policy, name, 100) for name in "abc"]
    assert admitted(policy) == [["a", "b", "c"]]
    for entry, tokens in zip(entries, (20_000, 9000, 22_000), strict=True):
        policy.replied(entry, 100, tokens)
    assert admitted(policy) == [["a", "c"]]
    policy.remove(entries[2], 1)
    assert admitted(policy) == [["a", "b"]]


def test_a_large_context_is_not_passed_over_by_small_ones():
    policy = Policy([Replica("a", 50_000)])
    first, _large = waiting(policy, "first", 100), waiting(policy, "larger than the cache", 80_000)
    waiting(policy, "small", 100)
    assert admitted(policy) == [["first"]]
    policy.remove(first, 1)
    assert admitted(policy) == [["larger than the cache"]]


def test_no_hold_passes_its_limit():
    policy = Policy([Replica("a", 50_000)])
    waiting(policy, "endless", 40_000)
    waiting(policy, "next", 40_000, max_held=100)
    assert (admitted(policy, 99), admitted(policy, 100), admitted(policy, 500)) == (
        [["endless"]],
        *[[["endless", "next"]]] * 2,
    )


def test_a_rollout_in_a_long_tool_call_makes_room():
    policy = Policy([Replica("a", 50_000)])
    testing = waiting(policy, "testing", 30_000)
    waiting(policy, "next", 30_000)
    policy.decide(0)
    policy.runs_tools(testing, 1)
    assert (admitted(policy, 2), admitted(policy, 60)) == ([["testing"]], [["next"]])


def test_sandboxes_start_ahead_of_need_but_not_all_at_once():
    policy = Policy([Replica("a", 50_000)])
    for number in range(200):
        policy.add(Entry(str(number), number, "system", 0, 10_000, number))
    started = policy.decide(0)
    assert 8 <= len(started) <= 20 and {entry.state for entry in started} == {State.STARTING}


def test_turns_with_no_usage_still_show_that_rollouts_are_short():
    policy = Policy([Replica("a", 50_000)])
    for number in range(50):
        entry = waiting(policy, f"done{number}", 100)
        policy.decide(0)
        policy.replied_without_usage(entry)
        policy.remove(entry, 1)
    for number in range(60):
        waiting(policy, str(number), 100)
    assert len(admitted(policy)[0]) == 60
