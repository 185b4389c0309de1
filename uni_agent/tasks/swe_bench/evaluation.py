"""One run of the evaluation script on one patch, in a sandbox that nothing has touched."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from uni_agent.errors import Kind, Wrecked
from uni_agent.sandbox import Sandbox
from uni_agent.sandbox.output import HeadTail
from uni_agent.sandbox.quoting import encode
from uni_agent.tasks.base import TaskOptions
from uni_agent.tasks.swe_bench import diffs, git
from uni_agent.tasks.swe_bench.history import remove_later_history
from uni_agent.tasks.swe_bench.log import EvalLog, Verdict
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.parsers import PARSERS, parser_of
from uni_agent.tasks.swe_bench.script import eval_script, reset_tests
from uni_agent.tasks.swe_bench.specs import ACTIVATE
from uni_agent.timeouts import Timeout

OUTPUT_LIMIT = 8 << 20
_INSTALL = re.compile(r"\b(pip3?|setup\.py) (install|develop|build)")
_APPLY = "use_own_git; git apply --whitespace=nowarn --numstat -z --apply $own/agent.patch"
# As in the official harness, a gold patch may need fuzz where the image has edited the same file.
APPLY_WITH_FUZZ = """use_own_git; cat >$own/gold.patch
git apply --whitespace=nowarn $own/gold.patch ||
  patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1 -i $own/gold.patch >&2"""
DOES_NOT_APPLY = "patch_does_not_apply"


@dataclass(frozen=True)
class Evaluation:
    log: EvalLog
    verdict: Verdict
    output: bytes
    timed_out: bool

    @property
    def passed(self) -> bool:
        return self.verdict.resolved and not self.timed_out

    @property
    def install_failed(self) -> bool:
        return any(map(_INSTALL.search, self.log.failed_commands))

    @property
    def breakdown(self) -> str | None:
        """What kept the tests from judging the patch. The patch may be the cause, or the image."""
        if self.verdict.resolved or self.timed_out:
            return None
        if any(command in ACTIVATE for command in self.log.failed_commands):
            return "the conda environment `testbed` cannot be activated"
        return self.verdict.problem


async def evaluate(
    sandbox: Sandbox, row: SweBenchMetadata, parts: Sequence[diffs.Section], options: TaskOptions, fuzzy: bool = False
) -> Evaluation:
    if options.grading == "strict":
        await remove_later_history(sandbox, Kind.GRADING_FAILED)
    nonce = f" {os.urandom(8).hex()}"
    folder = await _set_up(sandbox, row, encode(eval_script(row, nonce)), b"".join(part.text for part in parts))
    if parts:
        await _apply(sandbox, parts, fuzzy)
    log = EvalLog(PARSERS[row.log_parser or parser_of(row.repo)](), row.FAIL_TO_PASS, row.PASS_TO_PASS, nonce)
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
    result = Evaluation(log, log.verdict(), output.value(), timed_out)
    if not result.passed:
        await sandbox.kill(process)  # what the patch left running must not slow the gold patch's tests
    return result


async def _set_up(sandbox: Sandbox, row: SweBenchMetadata, script: bytes, patch: bytes) -> str:
    """Write our files, reset the tests, and see that `test_patch` applies before the patch can be to blame."""
    files = {"eval.sh": script, "test.patch": diffs.from_row(row.test_patch), "agent.patch": patch}
    lines = [f"head -c {len(data)} >$own/{name}" for name, data in files.items()]
    lines += [git.NEEDS_REPOSITORY, *reset_tests(row)]
    if row.test_patch:
        lines.append("git apply --check $own/test.patch || fail 'test_patch does not apply to the image'")
    script_text = "\n".join([*lines, "echo $own"])
    folder = await git.must_run(sandbox, Kind.GRADING_FAILED, "set up the tests", script_text, b"".join(files.values()))
    return folder.decode().strip()


async def _apply(sandbox: Sandbox, parts: Sequence[diffs.Section], fuzzy: bool) -> None:
    patch = b"".join(part.text for part in parts)
    done = await (git.run(sandbox, APPLY_WITH_FUZZ, patch) if fuzzy else git.run(sandbox, _APPLY))
    if not done.ok:
        await sandbox.check()
        raise Wrecked(DOES_NOT_APPLY, f"the patch does not apply: {git.complaint(done)}")
    changed = {diffs.to_text(entry.split(b"\t", 2)[-1]) for entry in done.output.split(b"\0")} - {""}
    if unnamed := changed - {path for part in parts for path in part.paths}:
        name = diffs.printable(min(unnamed))
        raise Wrecked(DOES_NOT_APPLY, f"the patch changes {name}, which none of its headers names")
