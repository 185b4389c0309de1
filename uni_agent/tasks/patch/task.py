"""The base of the families whose agent's change is taken as a patch and tested in a fresh sandbox."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from functools import cached_property

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.schema import KeyProblem
from uni_agent.tasks.base import Grade, Metadata, Task
from uni_agent.tasks.patch import diffs, git, history, snapshot
from uni_agent.tasks.patch.evaluation import Evaluation, evaluate
from uni_agent.tasks.patch.gold import GoldResult, gold_result
from uni_agent.tasks.patch.log import UNFINISHED
from uni_agent.tasks.patch.metadata import IMAGE_COLUMNS, image_in
from uni_agent.tasks.patch.spec import EvalSpec
from uni_agent.tasks.patch.steering import Selection, select


class PatchTask(Task[Metadata]):
    graded_by_patch = True
    limits_grading_network = True
    # An id or an image's name tells the fix's commit, its pull request or the kind of bug.
    answer_fields = frozenset({"eval_script", "hints_text", "instance_id", *IMAGE_COLUMNS})

    _start: str | None = None  # the id of the tree that the agent started on

    @abstractmethod
    def eval_spec(self) -> EvalSpec: ...

    def default_image(self) -> str | None:
        """The image of a row that names none."""
        return None

    @cached_property
    def tests(self) -> EvalSpec:
        return self.eval_spec()

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        image = spec.image or image_in(self.metadata.model_extra or {}) or self.default_image()
        if not image:
            raise KeyProblem("sandbox.image", "is missing. Give the row the image that holds its repository.")
        return dataclasses.replace(spec, image=image)

    def has_solution(self) -> bool:
        return bool(getattr(self.metadata, "patch", ""))

    async def prepare(self, sandbox: Sandbox) -> None:
        sandbox.workdir, sandbox.activate = git.WORKDIR, self.tests.activate
        await history.set_up(sandbox, self.tests.setup, Kind.SETUP_FAILED, for_agent=True)
        self._start = await snapshot.mark_start(sandbox)

    async def solve(self, sandbox: Sandbox) -> None:
        script = git.apply_with_fuzz(reverse=self.tests.gold_reversed)
        await git.must_run(sandbox, Kind.SETUP_FAILED, "apply the gold patch", script, self.tests.gold)

    async def take_patch(self, sandbox: Sandbox) -> bytes | None:
        if self._start is None:
            return None
        parts = diffs.sections(self.tests.gold)
        if self.tests.gold_reversed:
            added = [part.path for part in parts if part.deletes]
        else:
            added = [part.path for part in parts if part.path != part.source]
        return await snapshot.take(sandbox, self._start, always=[diffs.printable(path) for path in added])

    async def grade(self, sandbox: Sandbox, patch: bytes | None) -> Grade:
        patch, strict = patch or b"", self.options.grading == "strict"
        selection = await self._select(sandbox, patch, strict)
        result, gold = await evaluate(sandbox, self.tests, selection.kept, self.options), GoldResult(passed=True)
        if not result.passed or (strict and result.is_doubtful):
            result, gold = await self._check_against_gold(sandbox.spec, selection.kept, result)
        forged, problem = [], result.breakdown
        if strict and result.passed:
            forged, problem = _forged(result, gold), self._unproven(result, gold, selection)
        resolved = result.passed and not forged and not problem
        if gold.problem and not resolved:
            raise Fault(Kind.GRADING_FAILED, gold.problem)
        flags = {
            "empty_patch": not (selection.kept or selection.steering or selection.tests),
            "steering_files_left_out": selection.steering,
            "large_files_left_out": patch.startswith(snapshot.LEFT_OUT),
            "install_failed": result.install_failed,
            "tests_broke_down": problem,
            "results_forged": forged,
            "graded_with_network": gold.needs_network,
            "gold_patch_fails": self.tests.gold and not (resolved or gold.passed),
            "no_target_tests": not self.tests.fail_to_pass,
        }
        details = {
            "grading": self.options.grading,
            "failed_tests": result.verdict.failed_tests or forged,
            "FAIL_TO_PASS": result.verdict.fail_to_pass,
            "PASS_TO_PASS": result.verdict.pass_to_pass,
            "exit_status": result.log.exit_code,
            "problem": problem,
            "steering_files_left_out": selection.steering,
            "test_files_left_out": selection.tests,
        }
        raised = tuple(flag for flag in flags if flags[flag])
        return Grade(resolved, timed_out=result.timed_out, output=result.output, flags=raised, details=details)

    async def _select(self, sandbox: Sandbox, patch: bytes, strict: bool) -> Selection:
        hidden = diffs.paths(self.tests.test_patch) | self.tests.protected
        if self.tests.find_protected:
            found = await git.must_run(sandbox, Kind.GRADING_FAILED, "list the tests", self.tests.find_protected)
            hidden |= {diffs.to_text(path) for path in found.split(b"\0") if path}
        return select(patch, hidden, self.tests.steering if strict else None, self.tests.gold)

    def _unproven(self, result: Evaluation, gold: GoldResult, selection: Selection) -> str | None:
        """Why strict grading does not believe a log in which every listed test passed."""
        if not selection.kept:
            return "the patch changes no source file, so the listed tests pass without a fix"
        new = result.irregularities - gold.irregularities
        # A gold patch that fails is no guide to the build or the exit status, but its runner finishes all the same.
        return min(new if gold.passed else new & {UNFINISHED}, default=None)

    async def _check_against_gold(
        self, spec: SandboxSpec, parts: list[diffs.Section], result: Evaluation
    ) -> tuple[Evaluation, GoldResult]:
        """Get the gold patch's result, and test the agent's patch again with a network if the gold patch needs one."""
        gold = await gold_result(self, self.tests, spec)
        if gold.needs_network:
            async with Sandbox(dataclasses.replace(spec, network=True)) as sandbox:
                result = await evaluate(sandbox, self.tests, parts, self.options)
                if not result.passed:
                    await sandbox.check()
            if result.install_failed and not result.passed:  # the network may have gone down since
                gold = await gold_result(self, self.tests, spec, fresh=True)
        return result, gold


def _forged(result: Evaluation, gold: GoldResult) -> list[str]:
    """The tests whose passing result did not come from the runner, as far as the gold patch's run can tell."""
    late = result.log.late if gold.passed and not gold.has_late_results else set()
    unconfirmed = result.unconfirmed - gold.unconfirmed if result.unconfirmed and gold.unconfirmed is not None else ()
    return sorted((result.log.overturned - gold.overturned).union(late, unconfirmed))
