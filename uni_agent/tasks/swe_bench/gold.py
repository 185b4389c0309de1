"""Test the gold patch, to learn whether an instance needs a network and whether its image can judge a patch at all.

Each test has a fresh sandbox that no code of the agent's has run in, so a patch has no influence on the finding.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from uni_agent.errors import Wrecked
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.tasks import reference
from uni_agent.tasks.base import Task
from uni_agent.tasks.swe_bench import diffs
from uni_agent.tasks.swe_bench.evaluation import DOES_NOT_APPLY, Evaluation, evaluate
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.steering import select


@dataclass(frozen=True)
class GoldResult:
    passed: bool = False
    needs_network: bool = False
    problem: str | None = None  # why no failure on this instance can be blamed on a patch
    overturned: frozenset[str] = frozenset()  # tests that its log reports as failed and later as passed


async def gold_result(task: Task[SweBenchMetadata], spec: SandboxSpec, *, fresh: bool = False) -> GoldResult:
    def max_age(result: GoldResult) -> float:
        return 0 if fresh else math.inf if result.passed and not result.needs_network else reference.RECENT

    return await reference.cached(task, spec, lambda: _investigate(task, spec), max_age)


async def _investigate(task: Task[SweBenchMetadata], spec: SandboxSpec) -> GoldResult:
    try:
        result = await _compare_networks(task, spec)
        if result.needs_network or result.problem:  # one flaky failure must not cause either
            again = await _evaluate(task, spec)
            if again.passed or (result.problem and not _problem(task, again)):
                return _summarize(task, again)
        return result
    except Wrecked as wreck:
        return GoldResult(problem=None if wreck.flag == DOES_NOT_APPLY else f"even the gold patch fails: {wreck}")


async def _compare_networks(task: Task[SweBenchMetadata], spec: SandboxSpec) -> GoldResult:
    offline = await _evaluate(task, spec)
    if offline.passed or not (task.options.network_if_needed and task.metadata.patch):
        return _summarize(task, offline)
    online = await _evaluate(task, dataclasses.replace(spec, network=True))
    if online.passed or set(online.verdict.failed_tests) < set(offline.verdict.failed_tests):
        return dataclasses.replace(_summarize(task, online), needs_network=True)
    return _summarize(task, offline)


async def _evaluate(task: Task[SweBenchMetadata], spec: SandboxSpec) -> Evaluation:
    parts = select(diffs.from_row(task.metadata.patch), task.metadata, strict=False).kept
    async with Sandbox(spec) as sandbox:
        result = await evaluate(sandbox, task.metadata, parts, task.options, fuzzy=True)
        if not result.passed:
            await sandbox.check()
        return result


def _summarize(task: Task[SweBenchMetadata], result: Evaluation) -> GoldResult:
    return GoldResult(result.passed, problem=_problem(task, result), overturned=frozenset(result.log.overturned))


def _problem(task: Task[SweBenchMetadata], result: Evaluation) -> str | None:
    has_gold = bool(task.metadata.patch)
    if result.passed or (result.log.started and not has_gold):  # with no fix at all, a test module may fail to load
        return None
    install = "the install command failed, perhaps for want of a network" if result.install_failed else None
    if not (cause := "; ".join(filter(None, (result.breakdown, install)))):
        return None
    how = "with the gold patch" if has_gold else "with no patch"
    tail = result.output[-1500:].decode(errors="replace").strip()
    return f"the image cannot run the tests, even {how}: {cause}. The output ends:\n{tail}"
