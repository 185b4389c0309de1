"""SWE-bench Multilingual: 300 instances in nine languages, each with commands of its own.

commands.json holds those commands for rows that have no `eval_script`. scripts/derive-task-tables writes it.
"""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal, Self

import orjson
from pydantic import model_validator

from uni_agent.errors import choices
from uni_agent.schema import Text
from uni_agent.tasks.patch import diffs, script
from uni_agent.tasks.patch.log import SWEBENCH_5
from uni_agent.tasks.patch.metadata import EvalScript, PullRequest, swebench_image
from uni_agent.tasks.patch.parsers import PARSERS
from uni_agent.tasks.patch.spec import EvalSpec
from uni_agent.tasks.patch.steering import LANGUAGES
from uni_agent.tasks.patch.task import PatchTask

RULES = dataclasses.replace(SWEBENCH_5, reads_whole_log=True, builds=True)
# Two parser names stand for a choice by pull request.
_PARSERS_BY_VERSION = {
    "parse_log_jekyll": dict.fromkeys(("8047", "8167", "9141"), "parse_log_minitest")
    | dict.fromkeys(("8761", "8771"), "parse_log_cucumber"),
    "parse_log_immutable_js": {"2005": "parse_log_jest_json", "2006": "parse_log_jest"},
}


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = orjson.loads(Path(__file__).with_name("commands.json").read_bytes())
    return table


class MultilingualMetadata(PullRequest):
    version: Text = ""  # the number of the pull request
    eval_script: EvalScript = ""
    log_parser: str = ""
    eval_type: Literal["pass_and_fail"] = "pass_and_fail"

    @property
    def pull_request(self) -> str:
        return self.version or self.instance_id.rpartition("-")[2]

    @property
    def commands(self) -> dict[str, Any]:
        return _table().get(f"{self.repo.lower()} {self.pull_request}", {})

    @property
    def parser_name(self) -> str:
        name: str = self.log_parser or self.commands.get("parser", "")
        return _PARSERS_BY_VERSION.get(name, {}).get(self.pull_request, name)

    @model_validator(mode="after")
    def _can_be_tested(self) -> Self:
        if not self.commands and not (self.eval_script and self.log_parser):
            raise ValueError(
                f"version '{self.pull_request}' of {self.repo} is not an instance of SWE-bench Multilingual. "
                "Correct it, or give the row an eval_script and a log_parser."
            )
        if self.parser_name not in PARSERS:
            raise ValueError(f"unknown log_parser '{self.parser_name}'. {choices(self.parser_name, PARSERS)}")
        return self


class MultilingualTask(PatchTask[MultilingualMetadata]):
    Config = MultilingualMetadata

    def default_image(self) -> str:
        return swebench_image(self.metadata.instance_id)

    def eval_spec(self) -> EvalSpec:
        row = self.metadata
        test_patch, log_format = diffs.from_row(row.test_patch), PARSERS[row.parser_name]
        if row.eval_script:
            text = script.row_script(row.eval_script, test_patch, row.base_commit)
        else:
            before = [*script.ENTER, *script.put_tests_in_place(test_patch, row.base_commit), *row.commands["build"]]
            text = script.with_markers(before, row.commands["test"])
        return EvalSpec(
            script=text,
            log_format=log_format,
            fail_to_pass=row.FAIL_TO_PASS,
            pass_to_pass=row.PASS_TO_PASS,
            steering=LANGUAGES[log_format.language],
            rules=RULES,
            gold=diffs.from_row(row.patch),
            test_patch=test_patch,
            base_commit=row.base_commit,
        )
