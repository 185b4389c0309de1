"""One run of the evaluation script on one patch, in a sandbox that nothing has touched."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from uni_agent.errors import Kind, Wrecked
from uni_agent.sandbox import ExecResult, Sandbox
from uni_agent.sandbox.output import HeadTail
from uni_agent.sandbox.quoting import encode
from uni_agent.tasks.base import TaskOptions
from uni_agent.tasks.patch import diffs, git, history, witness
from uni_agent.tasks.patch.log import EvalLog, Verdict
from uni_agent.tasks.patch.script import CONDA, instrumented, reset_tests
from uni_agent.tasks.patch.spec import EvalSpec
from uni_agent.timeouts import Timeout

OUTPUT_LIMIT = 8 << 20
_INSTALL = re.compile(r"\b(pip3?|setup\.py) (install|develop|build)|^make init|^(p?npm|yarn|composer) (install|update)")
_APPLY = "use_own_git; git apply --whitespace=nowarn --numstat -z --apply $own/agent.patch"
DOES_NOT_APPLY = "patch_does_not_apply"


@dataclass(frozen=True)
class Evaluation:
    log: EvalLog
    verdict: Verdict
    output: bytes
    timed_out: bool
    unconfirmed: frozenset[str] | None = None  # see `witness`; None if no record was kept or read

    @property
    def passed(self) -> bool:
        return self.verdict.resolved and not self.timed_out

    @property
    def is_doubtful(self) -> bool:
        """Whether strict grading needs the gold patch's result before it believes a pass."""
        return bool(self.log.overturned or self.log.late or self.irregularities or self.unconfirmed)

    @property
    def install_failed(self) -> bool:
        return any(map(_INSTALL.search, self.log.failed_commands))

    @property
    def breakdown(self) -> str | None:
        """What kept the tests from judging the patch. The patch may be the cause, or the image."""
        if self.verdict.resolved or self.timed_out:
            return None
        if any(command in CONDA for command in self.log.failed_commands):
            return "the conda environment `testbed` cannot be activated"
        return self.verdict.problem

    @property
    def irregularities(self) -> frozenset[str]:
        """Signs that a passing log may not describe the patched code. They count unless the gold patch has them too."""
        failed = [*(self.log.failed_commands if self.log.rules.builds else []), *self.log.failed_builds]
        builds = [f"the build failed at `{line}`" for line in failed if not _INSTALL.search(line)]
        others = [self.log.unexplained_exit, self.log.unfinished_runner, *self.log.parser_irregularities]
        return frozenset(filter(None, [*builds, *others]))


async def evaluate(
    sandbox: Sandbox, spec: EvalSpec, parts: Sequence[diffs.Section], options: TaskOptions, *, gold: bool = False
) -> Evaluation:
    """Test the patch made of `parts`. With `gold`, they are those of the row's own patch."""
    strict = options.grading == "strict"
    await history.set_up(sandbox, spec.setup, Kind.GRADING_FAILED, for_agent=False, prune=strict)
    nonce = f" {os.urandom(8).hex()}"
    patch = b"".join(part.text for part in parts)
    folder = await _set_up(sandbox, spec, encode(instrumented(spec.script, nonce)), b"" if gold else patch)
    watched = strict and await witness.install(sandbox, spec.log_format.language)
    if parts:
        script, stdin = (git.apply_with_fuzz(reverse=spec.gold_reversed), patch) if gold else (_APPLY, b"")
        await _check_applied(sandbox, parts, await git.run(sandbox, script, stdin))
    log = spec.new_log(strict=strict, nonce=nonce)
    output = HeadTail(OUTPUT_LIMIT)

    def read(data: bytes) -> None:
        output.add(data)
        log.add(data)

    env = {} if sandbox.spec.network else {"PIP_RETRIES": "0"}  # no retry can succeed
    async with sandbox.start_process(f"bash {folder}/eval.sh", cwd=git.WORKDIR, env=env) as process:
        with contextlib.suppress(TimeoutError):
            async with Timeout(options.eval_timeout):
                await process.drain(read)
        timed_out = process.status is None
    result = Evaluation(log, log.verdict(output.value()), output.value(), timed_out)
    if not result.passed:
        await sandbox.kill(process)  # what the patch left running must not slow the gold patch's tests
    if watched and (gold or result.passed):
        return dataclasses.replace(result, unconfirmed=await witness.unconfirmed(sandbox, spec))
    return result


async def _set_up(sandbox: Sandbox, spec: EvalSpec, script: bytes, patch: bytes) -> str:
    """Write our files, reset the tests, and see that `test_patch` applies before the patch can be to blame."""
    files = {"eval.sh": script, "test.patch": spec.test_patch, "agent.patch": patch}
    lines = [f"head -c {len(data)} >$own/{name}" for name, data in files.items()]
    lines += [git.NEEDS_REPOSITORY, *reset_tests(spec.test_patch, spec.base_commit)]
    if spec.test_patch:
        lines.append("git apply --check $own/test.patch || fail 'test_patch does not apply to the image'")
    script_text = "\n".join([*lines, "echo $own"])
    folder = await git.must_run(sandbox, Kind.GRADING_FAILED, "set up the tests", script_text, b"".join(files.values()))
    return folder.decode().strip()


async def _check_applied(sandbox: Sandbox, parts: Sequence[diffs.Section], done: ExecResult) -> None:
    if not done.ok:
        await sandbox.check()
        raise Wrecked(DOES_NOT_APPLY, f"the patch does not apply: {git.complaint(done)}")
    changed = {diffs.to_text(entry.split(b"\t", 2)[-1]) for entry in done.output.split(b"\0")} - {""}
    if unnamed := changed - {path for part in parts for path in part.paths}:
        name = diffs.printable(min(unnamed))
        raise Wrecked(DOES_NOT_APPLY, f"the patch changes {name}, which none of its headers names")
