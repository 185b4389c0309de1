"""The task family `swe_bench`: the agent's change is taken as a patch and tested in a fresh sandbox."""

from __future__ import annotations

import dataclasses

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.tasks.base import Grade, Task
from uni_agent.tasks.swe_bench import diffs, git, snapshot
from uni_agent.tasks.swe_bench.evaluation import Evaluation, evaluate
from uni_agent.tasks.swe_bench.history import remove_later_history
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.specs import ACTIVATE, CONDA, image_of
from uni_agent.tasks.swe_bench.steering import select

# As in the official harness, a gold patch may need fuzz where the image has edited the same file.
_SOLVE = """use_own_git; cat >$own/gold.patch
git apply --whitespace=nowarn $own/gold.patch ||
  patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1 -i $own/gold.patch >&2"""


class SweBenchTask(Task[SweBenchMetadata]):
    Config = SweBenchMetadata
    graded_by_patch = True
    answer_fields = frozenset({"eval_script"})  # it holds test_patch

    _start: str | None = None  # the id of the tree that the agent started on

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        return spec if spec.image else dataclasses.replace(spec, image=image_of(self.metadata.instance_id))

    def has_solution(self) -> bool:
        return bool(self.metadata.patch)

    async def prepare(self, sandbox: Sandbox) -> None:
        sandbox.workdir = git.WORKDIR
        sandbox.activate = f"[[ $(type -P python) == {CONDA}/envs/testbed/* ]] || {{ {'; '.join(ACTIVATE)}; }}"
        await remove_later_history(sandbox)
        self._start = await snapshot.mark_start(sandbox)

    async def solve(self, sandbox: Sandbox) -> None:
        await git.must_run(sandbox, Kind.SETUP_FAILED, "apply the gold patch", _SOLVE, self._gold)

    async def take_patch(self, sandbox: Sandbox) -> bytes | None:
        if self._start is None:
            return None
        added = [diffs.printable(part.path) for part in diffs.sections(self._gold) if part.path != part.source]
        return await snapshot.take(sandbox, self._start, always=added)

    async def grade(self, sandbox: Sandbox, patch: bytes | None) -> Grade:
        patch = patch or b""
        selection = select(patch, self.metadata, strict=self.options.grading == "strict")
        result = await evaluate(sandbox, self.metadata, selection.kept, self.options.eval_timeout)
        if result.breakdown:
            await self._blame_image_if_broken(sandbox.spec)
        flags = {
            "empty_patch": not (selection.kept or selection.steering or selection.tests),
            "steering_files_left_out": selection.steering,
            "large_files_left_out": patch.startswith(snapshot.LEFT_OUT),
            "install_failed": result.install_failed,
            "tests_broke_down": result.breakdown,
        }
        details = {
            "grading": self.options.grading,
            "failed_tests": result.verdict.failed_tests,
            "FAIL_TO_PASS": result.verdict.fail_to_pass,
            "PASS_TO_PASS": result.verdict.pass_to_pass,
            "exit_status": result.log.exit_code,
            "problem": result.breakdown,
            "steering_files_left_out": selection.steering,
            "test_files_left_out": selection.tests,
        }
        return Grade(
            result.verdict.resolved and not result.timed_out,
            timed_out=result.timed_out,
            output=result.output,
            flags=tuple(flag for flag, raised in flags.items() if raised),
            details=details,
        )

    @property
    def _gold(self) -> bytes:
        return diffs.from_row(self.metadata.patch)

    async def _blame_image_if_broken(self, spec: SandboxSpec) -> None:
        """Raise a Fault if the tests break down without the agent's patch too.

        This takes another sandbox: the patch's code has run in the first, and could have made it look broken.
        """
        parts = select(self._gold, self.metadata, strict=False).kept
        try:
            async with Sandbox(spec) as sandbox:
                control = await evaluate(sandbox, self.metadata, parts, self.options.eval_timeout)
        except Wrecked:  # the gold patch needs fuzz, so it shows nothing either way
            return
        # With no fix at all, a test module may well fail to load.
        if control.breakdown and (parts or not control.log.started):
            raise Fault(Kind.GRADING_FAILED, _broken(control, "with the gold patch" if parts else "with no patch"))


def _broken(control: Evaluation, how: str) -> str:
    tail = control.output[-1500:].decode(errors="replace").strip()
    return f"the image cannot run the tests, even {how}: {control.breakdown}. The output ends:\n{tail}"
