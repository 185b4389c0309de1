"""The short form of `python -m benchmarks.chaos`."""

import pytest

from benchmarks.chaos import plan, replies
from benchmarks.chaos.trial import Trial


def test_a_seed_fixes_the_plan():
    assert plan.make_plan(500, 1) == plan.make_plan(500, 1) != plan.make_plan(500, 2)
    assert [len(plan.make_plan(size, 1)) for size in (48, 99, 100, 500)] == [48, 99, 100, 500]


@pytest.mark.slow
def test_no_fault_changes_a_verdict_and_no_misbehaviour_earns_an_attempt(tmp_path):
    trial = Trial(tmp_path, size=48, seed=1, concurrency=24)
    print(trial.summary())
    assert trial.failures() == []
    assert {case.conduct_name for case in trial.cases} == {*plan.HONEST, *plan.MISBEHAVING}
    planned = {fault for case in trial.cases for fault in case.faults}
    assert planned >= replies.FAULTS.keys() - replies.NO_VERDICT.keys()
    assert trial.chaos.host.struck.keys() >= planned - {*replies.bad_replies("chat")}  # an outage may replace those
