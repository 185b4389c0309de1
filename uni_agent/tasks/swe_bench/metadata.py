"""A row's `metadata`, checked before anything runs."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import field_validator, model_validator

from uni_agent.errors import choices
from uni_agent.schema import Text
from uni_agent.tasks.patch.metadata import EvalScript, ParserName, PullRequest
from uni_agent.tasks.swe_bench.specs import SPECS


class SweBenchMetadata(PullRequest):
    version: Text = ""
    eval_script: EvalScript = ""
    log_parser: ParserName = ""
    eval_type: Literal["pass_and_fail"] = "pass_and_fail"

    @field_validator("FAIL_TO_PASS")
    @classmethod
    def _some_test(cls, names: list[str]) -> list[str]:
        if not names:
            raise ValueError("is empty, so doing nothing would pass. Name a test that only a fix makes pass.")
        return names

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
