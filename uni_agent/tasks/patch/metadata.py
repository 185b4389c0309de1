"""The keys of a row's `metadata` that the families share, checked before anything runs."""

from __future__ import annotations

from typing import Annotated, Any

import orjson
from pydantic import AfterValidator, BeforeValidator, Field

from uni_agent.errors import choices
from uni_agent.schema import Text
from uni_agent.tasks.base import TaskMetadata
from uni_agent.tasks.patch import diffs
from uni_agent.tasks.patch.log import END, START
from uni_agent.tasks.patch.parsers import PARSERS

IMAGE_COLUMNS = ("image", "docker_image", "image_name")


def _from_json(value: Any) -> Any:
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError as error:
        raise ValueError(f'is not JSON ({error}). Give a list of test names, such as ["test_a", "test_b"].') from None


def _git_patch(patch: str) -> str:
    paths = diffs.paths(diffs.from_row(patch))
    if patch and not paths:
        raise ValueError("is not a patch. Give the output of `git diff`.")
    if any({"", ".", "..", ".git"} & set(path.split("/")) for path in paths):
        raise ValueError("names a path that is not a file of the repository. Give the output of `git diff`.")
    return patch


def _has_markers(script: str) -> str:
    if script and not 0 <= script.rfind(START) < script.rfind(END):
        raise ValueError(f"must print '{START}' before the tests and '{END}' after them.")
    return script


def _known_parser(name: str) -> str:
    if name and name not in PARSERS:
        raise ValueError(f"unknown parser '{name}'. {choices(name, PARSERS)}")
    return name


def _as_lines(value: Any) -> Any:
    return "\n".join(value) if isinstance(value, list) and all(isinstance(line, str) for line in value) else value


TestNames = Annotated[list[str], BeforeValidator(_from_json)]
Patch = Annotated[str, AfterValidator(_git_patch)]
EvalScript = Annotated[str, AfterValidator(_has_markers)]
ParserName = Annotated[str, AfterValidator(_known_parser)]
Commands = Annotated[str, BeforeValidator(_as_lines)]  # bash, or a list of its lines


class PullRequest(TaskMetadata):
    """An instance that was made from a real change: its fix, its tests, and the commit that it started from."""

    repo: str
    base_commit: Text = Field(pattern=r"^\w[\w./-]*$")
    patch: str = ""
    test_patch: Patch
    FAIL_TO_PASS: TestNames
    PASS_TO_PASS: TestNames


def image_in(row: dict[str, Any]) -> str | None:
    """The image that a row names in a column of its own."""
    named = (row.get(column) for column in IMAGE_COLUMNS)
    return next(
        (name.strip().removesuffix(":latest") for name in named if isinstance(name, str) and name.strip()), None
    )


def swebench_image(instance_id: str, owner: str = "swebench", separator: str = "_1776_") -> str:
    return f"{owner}/sweb.eval.x86_64.{instance_id.lower().replace('__', separator)}"
