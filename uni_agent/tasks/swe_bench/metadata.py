"""A row's `metadata`, checked before anything runs."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BeforeValidator, Field, field_validator, model_validator

from uni_agent.errors import choices
from uni_agent.schema import Text
from uni_agent.tasks.base import TaskMetadata
from uni_agent.tasks.swe_bench import diffs
from uni_agent.tasks.swe_bench.log import END, START
from uni_agent.tasks.swe_bench.parsers import PARSERS
from uni_agent.tasks.swe_bench.specs import SPECS


def _from_json(value: Any) -> Any:
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError as error:
        raise ValueError(f'is not JSON ({error}). Give a list of test names, such as ["test_a", "test_b"].') from None


TestNames = Annotated[list[str], BeforeValidator(_from_json)]


class SweBenchMetadata(TaskMetadata):
    repo: str
    version: Text = ""
    base_commit: Text = Field(pattern=r"^\w[\w./-]*$")
    patch: str = ""
    test_patch: str
    FAIL_TO_PASS: TestNames
    PASS_TO_PASS: TestNames
    eval_script: str = ""
    log_parser: str = ""
    eval_type: Literal["pass_and_fail"] = "pass_and_fail"

    @field_validator("FAIL_TO_PASS")
    @classmethod
    def _some_test(cls, names: list[str]) -> list[str]:
        if not names:
            raise ValueError("is empty, so doing nothing would pass. Name a test that only a fix makes pass.")
        return names

    @field_validator("test_patch")
    @classmethod
    def _git_patch(cls, patch: str) -> str:
        paths = diffs.paths(diffs.from_row(patch))
        if patch and not paths:
            raise ValueError("is not a patch. Give the output of `git diff`.")
        if any({"", ".", "..", ".git"} & set(path.split("/")) for path in paths):
            raise ValueError("names a path that is not a file of the repository. Give the output of `git diff`.")
        return patch

    @field_validator("eval_script")
    @classmethod
    def _has_markers(cls, script: str) -> str:
        if script and not 0 <= script.rfind(START) < script.rfind(END):
            raise ValueError(f"must print '{START}' before the tests and '{END}' after them.")
        return script

    @field_validator("log_parser")
    @classmethod
    def _known_parser(cls, name: str) -> str:
        if name and name not in PARSERS:
            raise ValueError(f"unknown parser '{name}'. {choices(name, PARSERS)}")
        return name

    @model_validator(mode="after")
    def _can_be_tested(self) -> Self:
        if self.eval_script:
            return self
        hint = "Correct it, or give the row an eval_script."
        if self.repo not in SPECS:
            raise ValueError(f"unknown repo '{self.repo}'. {hint} {choices(self.repo, SPECS)}")
        if self.version not in SPECS[self.repo]:
            known = ", ".join(SPECS[self.repo])
            raise ValueError(f"unknown version '{self.version}' of {self.repo}. {hint} Known: {known}.")
        if not self.test_patch:
            raise ValueError(f"test_patch is empty, so it names no test file to run. {hint}")
        return self
