"""Test the gold patch, to learn whether an instance needs a network and whether its image can judge a patch at all.

Each test has a fresh sandbox that no code of the agent's has run in, so a patch has no influence on the finding.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from uni_agent.errors import Wrecked
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.tasks import reference
from uni_agent.tasks.base import Task
from uni_agent.tasks.patch import diffs
from uni_agent.tasks.patch.evaluation import DOES_NOT_APPLY, Evaluation, evaluate
from uni_agent.tasks.patch.spec import EvalSpec
from uni_agent.tasks.patch.steering import select


@dataclass(frozen=True)
class GoldResult:
    passed: bool = False
    needs_network: bool = False
    problem: str | None = None  # why no failure on this instance can be blamed on a patch
    overturned: frozenset[str] = frozenset()  # tests whose good result another part of its log contradicts
    has_late_results: bool = False
    irregularities: frozenset[str] = frozenset()
    unconfirmed: frozenset[str] | None = None  # the tests that its runner's record lacks; None if there is no record


async def gold_result(task: Task[Any], tests: EvalSpec, spec: SandboxSpec, *, fresh: bool = False) -> GoldResult:
    def max_age(result: GoldResult) -> float:
        return 0 if fresh else math.inf if result.passed and not result.needs_network else reference.RECENT

    return await reference.cached(task, spec, lambda: _investigate(task, tests, spec), max_age)


async def _investigate(task: Task[Any], tests: EvalSpec, spec: SandboxSpec) -> GoldResult:
    try:
        result = await _compare_networks(task, tests, spec)
        if result.needs_network or result.problem:  # one flaky failure must not cause either
            again = await _evaluate(task, tests, spec)
            if again.passed or (result.problem and not _problem(tests, again)):
                return _summarize(tests, again)
        return result
    except Wrecked as wreck:
        return GoldResult(problem=None if wreck.flag == DOES_NOT_APPLY else f"even the gold patch fails: {wreck}")


async def _compare_networks(task: Task[Any], tests: EvalSpec, spec: SandboxSpec) -> GoldResult:
    offline = await _evaluate(task, tests, spec)
    if offline.passed or not (task.options.network_if_needed and tests.gold):
        return _summarize(tests, offline)
    online = await _evaluate(task, tests, dataclasses.replace(spec, network=True))
    if online.passed or set(online.verdict.failed_tests) < set(offline.verdict.failed_tests):
        return dataclasses.replace(_summarize(tests, online), needs_network=True)
    return _summarize(tests, offline)


async def _evaluate(task: Task[Any], tests: EvalSpec, spec: SandboxSpec) -> Evaluation:
    parts = select(tests.gold, diffs.paths(tests.test_patch)).kept
    async with Sandbox(spec) as sandbox:
        result = await evaluate(sandbox, tests, parts, task.options, gold=True)
        if not result.passed:
            await sandbox.check()
        return result


def _summarize(tests: EvalSpec, result: Evaluation) -> GoldResult:
    return GoldResult(
        passed=result.passed,
        problem=_problem(tests, result),
        overturned=frozenset(result.log.overturned),
        has_late_results=bool(result.log.late),
        irregularities=result.irregularities,
        unconfirmed=result.unconfirmed,
    )


def _problem(tests: EvalSpec, result: Evaluation) -> str | None:
    has_gold = bool(tests.gold)
    if result.passed or (result.log.started and not has_gold):  # with no fix at all, a test module may fail to load
        return None
    install = "the install command failed, perhaps for want of a network" if result.install_failed else None
    if not (cause := "; ".join(filter(None, (result.breakdown, install)))):
        return None
    how = "with the gold patch" if has_gold else "with no patch"
    tail = result.output[-1500:].decode(errors="replace").strip()
    return f"the image cannot run the tests, even {how}: {cause}. The output ends:\n{tail}"
