"""SWE-rebench: Python repositories whose rows carry their own install and test commands."""

from __future__ import annotations

from pydantic import Field

from uni_agent.tasks.patch import diffs, script
from uni_agent.tasks.patch.log import SWEBENCH_4
from uni_agent.tasks.patch.metadata import Commands, ParserName, PullRequest, swebench_image
from uni_agent.tasks.patch.parsers import PARSERS, python
from uni_agent.tasks.patch.parsers.base import stateless
from uni_agent.tasks.patch.spec import EvalSpec
from uni_agent.tasks.patch.steering import LANGUAGES
from uni_agent.tasks.patch.task import PatchTask

# The set's test names come from the parsers of swebench 4.1.0, of which this one has changed since.
_PARSERS = {**PARSERS, "parse_log_pytest_v2": stateless("python", python.pytest_coloured, python.HINT)}


class RebenchMetadata(PullRequest):
    install: Commands = ""
    eval_commands: Commands = ""
    test_cmd: Commands = Field(min_length=1)
    log_parser: ParserName = ""


class RebenchTask(PatchTask[RebenchMetadata]):
    Config = RebenchMetadata

    def default_image(self) -> str:
        return swebench_image(self.metadata.instance_id, "swerebench")

    def eval_spec(self) -> EvalSpec:
        row = self.metadata
        test_patch, log_format = diffs.from_row(row.test_patch), _PARSERS[row.log_parser or "parse_log_pytest"]
        tests = script.command(row.test_cmd.rstrip(), script.files_to_run(test_patch))
        return EvalSpec(
            script=script.conda_script(test_patch, row.base_commit, [row.eval_commands, row.install], tests),
            log_format=log_format,
            fail_to_pass=row.FAIL_TO_PASS,
            pass_to_pass=row.PASS_TO_PASS,
            steering=LANGUAGES[log_format.language],
            rules=SWEBENCH_4,
            gold=diffs.from_row(row.patch),
            test_patch=test_patch,
            base_commit=row.base_commit,
            activate=script.CONDA_FOR_AGENT,
        )
