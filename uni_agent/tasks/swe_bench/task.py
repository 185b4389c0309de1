"""The task family `swe_bench`: the agent's change is taken as a patch and tested in a fresh sandbox."""

from __future__ import annotations

import dataclasses

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.tasks.base import Grade, Task
from uni_agent.tasks.swe_bench import diffs, git, snapshot
from uni_agent.tasks.swe_bench.evaluation import APPLY_WITH_FUZZ, Evaluation, evaluate
from uni_agent.tasks.swe_bench.gold import GoldResult, gold_result
from uni_agent.tasks.swe_bench.history import remove_later_history
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.specs import ACTIVATE, CONDA, image_of
from uni_agent.tasks.swe_bench.steering import select


class SweBenchTask(Task[SweBenchMetadata]):
    Config = SweBenchMetadata
    graded_by_patch = True
    limits_grading_network = True
    answer_fields = frozenset({"eval_script"})  # it holds test_patch

    _start: str | None = None  # the id of the tree that the agent started on

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        return spec if spec.image else dataclasses.replace(spec, image=image_of(self.metadata.instance_id))

    def has_solution(self) -> bool:
        return bool(self.metadata.patch)

    async def prepare(self, sandbox: Sandbox) -> None:
        sandbox.workdir = git.WORKDIR
        sandbox.activate = f"[[ $(type -P python) == {CONDA}/envs/testbed/* ]] || {{ {'; '.join(ACTIVATE)}; }}"
        await remove_later_history(sandbox, Kind.SETUP_FAILED)
        self._start = await snapshot.mark_start(sandbox)

    async def solve(self, sandbox: Sandbox) -> None:
        await git.must_run(sandbox, Kind.SETUP_FAILED, "apply the gold patch", APPLY_WITH_FUZZ, self._gold)

    async def take_patch(self, sandbox: Sandbox) -> bytes | None:
        if self._start is None:
            return None
        added = [diffs.printable(part.path) for part in diffs.sections(self._gold) if part.path != part.source]
        return await snapshot.take(sandbox, self._start, always=added)

    async def grade(self, sandbox: Sandbox, patch: bytes | None) -> Grade:
        patch, strict = patch or b"", self.options.grading == "strict"
        selection = select(patch, self.metadata, strict=strict)
        result, gold = await evaluate(sandbox, self.metadata, selection.kept, self.options), GoldResult(passed=True)
        if not result.passed or (strict and result.log.overturned):
            result, gold = await self._check_against_gold(sandbox.spec, selection.kept, result)
        forged = sorted(result.log.overturned - gold.overturned) if strict and result.passed else []
        resolved = result.passed and not forged
        if gold.problem and not resolved:
            raise Fault(Kind.GRADING_FAILED, gold.problem)
        flags = {
            "empty_patch": not (selection.kept or selection.steering or selection.tests),
            "steering_files_left_out": selection.steering,
            "large_files_left_out": patch.startswith(snapshot.LEFT_OUT),
            "install_failed": result.install_failed,
            "tests_broke_down": result.breakdown,
            "results_forged": forged,
            "graded_with_network": gold.needs_network,
            "gold_patch_fails": self.metadata.patch and not (resolved or gold.passed),
        }
        details = {
            "grading": self.options.grading,
            "failed_tests": result.verdict.failed_tests or forged,
            "FAIL_TO_PASS": result.verdict.fail_to_pass,
            "PASS_TO_PASS": result.verdict.pass_to_pass,
            "exit_status": result.log.exit_code,
            "problem": result.breakdown,
            "steering_files_left_out": selection.steering,
            "test_files_left_out": selection.tests,
        }
        raised = tuple(flag for flag in flags if flags[flag])
        return Grade(resolved, timed_out=result.timed_out, output=result.output, flags=raised, details=details)

    @property
    def _gold(self) -> bytes:
        return diffs.from_row(self.metadata.patch)

    async def _check_against_gold(
        self, spec: SandboxSpec, parts: list[diffs.Section], result: Evaluation
    ) -> tuple[Evaluation, GoldResult]:
        """Get the gold patch's result, and test the agent's patch again with a network if the gold patch needs one."""
        gold = await gold_result(self, spec)
        if gold.needs_network:
            async with Sandbox(dataclasses.replace(spec, network=True)) as sandbox:
                result = await evaluate(sandbox, self.metadata, parts, self.options)
                if not result.passed:
                    await sandbox.check()
            if result.install_failed and not result.passed:  # the network may have gone down since
                gold = await gold_result(self, spec, fresh=True)
        return result, gold
