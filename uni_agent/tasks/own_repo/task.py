"""Changes to a user's own repository. One image serves them all, and each sandbox first goes back to `base_commit`."""

from __future__ import annotations

import shlex

from pydantic import Field

from uni_agent.sandbox.quoting import quote
from uni_agent.tasks.patch import diffs, history, script
from uni_agent.tasks.patch.log import Rules
from uni_agent.tasks.patch.metadata import Commands, ParserName, Patch, PullRequest
from uni_agent.tasks.patch.parsers import PARSERS
from uni_agent.tasks.patch.spec import EvalSpec, Setup
from uni_agent.tasks.patch.steering import LANGUAGES
from uni_agent.tasks.patch.task import PatchTask

DEFAULT_PARSER = "parse_log_pytest_v2"
# The tests get the environment that the agent's shell has.
_READ_BASHRC = "set +ux; PS1='$ '; [ ! -r ~/.bashrc ] || . ~/.bashrc >/dev/null 2>&1 </dev/null; set -x"
_APPLY_SETUP_PATCH = """git reset -q --hard
git apply --index --whitespace=nowarn || fail 'setup_patch does not apply: the image has changed. Make the rows again'
"""


class OwnRepoMetadata(PullRequest):
    test_cmd: Commands = Field(min_length=1)  # `{files}` stands for the files of `test_patch`
    log_parser: ParserName = DEFAULT_PARSER
    setup_patch: Patch = ""  # from the image's HEAD to `base_commit`, for an image that lacks that commit


class OwnRepoTask(PatchTask[OwnRepoMetadata]):
    Config = OwnRepoMetadata

    def eval_spec(self) -> EvalSpec:
        row = self.metadata
        test_patch, log_format = diffs.from_row(row.test_patch), PARSERS[row.log_parser or DEFAULT_PARSER]
        deleted = {part.path for part in diffs.sections(test_patch) if part.deletes}
        files = shlex.join(path for path in script.files_to_run(test_patch) if path not in deleted)
        before = [_READ_BASHRC, *script.ENTER, *script.put_tests_in_place(test_patch, "HEAD")]
        # `set -E` hands the trap that reports failed commands to this one subshell.
        tests = f"set -E; ( set +E\n{row.test_cmd.replace('{files}', files)}\n)"
        return EvalSpec(
            script=script.with_markers(before, tests),
            log_format=log_format,
            fail_to_pass=row.FAIL_TO_PASS,
            pass_to_pass=row.PASS_TO_PASS,
            steering=LANGUAGES[log_format.language],
            rules=Rules(builds_in_tests=True),
            gold=diffs.from_row(row.patch),
            test_patch=test_patch,
            setup=self._setup(),
        )

    def _setup(self) -> Setup:
        row = self.metadata
        if row.setup_patch:
            patch = diffs.from_row(row.setup_patch)
            return Setup(_APPLY_SETUP_PATCH + history.REMOVE_BYTECODE, patch, new_history=True)
        # The image's uncommitted edits stay, unless they are in the way.
        checkout = f"git checkout -q --detach {quote(row.base_commit)} --"
        return Setup(f"{checkout} 2>/dev/null || {checkout.replace('-q', '-qf', 1)}\n{history.REMOVE_BYTECODE}")
