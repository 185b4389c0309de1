"""Find a change's two lists of tests, by running the tests without its fix and with it."""

from __future__ import annotations

from dataclasses import dataclass

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.tasks.base import TaskOptions
from uni_agent.tasks.own_repo.changes import DIFF, Repository
from uni_agent.tasks.patch import diffs, git
from uni_agent.tasks.patch.evaluation import evaluate
from uni_agent.tasks.patch.log import PASSING
from uni_agent.tasks.patch.preprocess import LeftOut
from uni_agent.tasks.patch.snapshot import PATCH_LIMIT
from uni_agent.tasks.patch.spec import EvalSpec


@dataclass(frozen=True)
class Discovery:
    sandbox: SandboxSpec
    options: TaskOptions
    repeats: int

    async def setup_patch(self, repository: Repository, base: str) -> bytes | None:
        """None if the image has the commit `base`. Else the patch that leads there from the image's HEAD."""
        async with Sandbox(self.sandbox) as sandbox:
            has_base = f"{git.NEEDS_REPOSITORY}git rev-parse -q --verify {base}^{{commit}} || :"
            if await git.must_run(sandbox, Kind.SETUP_FAILED, "read the image's repository", has_base):
                return None
            tree, pack = repository.pack_of_tree(base)
            script = f"git index-pack --stdin >/dev/null; git {' '.join(DIFF)} HEAD {tree} --"
            patch = await git.must_run(sandbox, Kind.SETUP_FAILED, "compare the image with the commit", script, pack)
        if len(patch) > PATCH_LIMIT:
            raise LeftOut(f"the image lacks its base commit, and differs from that by over {PATCH_LIMIT >> 20} MiB")
        return patch

    async def test_lists(self, tests: EvalSpec) -> tuple[list[str], list[str]]:
        """FAIL_TO_PASS and PASS_TO_PASS. A test whose result differs between repeats is in neither."""
        after = [await self._passing(tests, fixed=True)]
        before = [await self._passing(tests, fixed=False)]
        for _ in range(self.repeats - 1 if after[0] - before[0] else 0):
            after.append(await self._passing(tests, fixed=True))
            before.append(await self._passing(tests, fixed=False))
        passing = set.intersection(*after)
        if not (targets := passing.difference(*before)):
            raise LeftOut("no test fails before the change and passes after it")
        return sorted(targets), sorted(passing.intersection(*before))

    async def _passing(self, tests: EvalSpec, *, fixed: bool) -> set[str]:
        async with Sandbox(self.sandbox) as sandbox:
            try:
                parts = diffs.sections(tests.gold) if fixed else []
                result = await evaluate(sandbox, tests, parts, self.options, gold=True)
            except Wrecked as wreck:
                raise LeftOut("it cannot be tested", str(wreck)) from None
            except Fault as fault:
                if fault.kind is not Kind.GRADING_FAILED:
                    raise
                raise LeftOut("it cannot be tested", str(fault)) from None
            await sandbox.check()
        if fixed and (result.timed_out or result.verdict.problem):
            reason = "the tests took longer than --timeout" if result.timed_out else result.verdict.problem
            raise LeftOut(reason, f"The output ends:\n{result.output[-1500:].decode(errors='replace')}")
        return {name for name, status in result.log.statuses.items() if status in PASSING}
