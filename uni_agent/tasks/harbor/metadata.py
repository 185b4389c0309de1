"""What a row holds of a Harbor task. Its timeouts, resources, image and network are the row's usual keys."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from uni_agent.errors import BadInput
from uni_agent.schema import Config, Count, EnvVars, Seconds, Text
from uni_agent.tasks.base import TaskMetadata
from uni_agent.tasks.harbor.archive import unpack

FORMAT_VERSION = 1
SCRIPTS = {"tests": "test.sh", "solution": "solve.sh"}
GRANTED = "UNI_AGENT_TASK_ENV_"  # the only variables of the host that a task can read start with this
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


def _absolute(folder: str) -> str:
    if not folder.startswith("/") or not folder.isprintable():
        raise ValueError("must be an absolute path, such as '/app'.")
    return folder


Workdir = Annotated[str, AfterValidator(_absolute)]
User = Annotated[Text, Field(pattern=r"^(\w[\w.-]*)?$")]


class Healthcheck(Config):
    command: str
    interval_sec: float = Field(5, ge=0)
    timeout_sec: Seconds = 30
    start_period_sec: float = Field(0, ge=0)
    start_interval_sec: float = Field(5, ge=0)
    retries: Count = 3


class Startup(Config):
    """What the task's Dockerfile says about starting a container."""

    workdir: str | None = None
    user: str = ""
    entrypoint: tuple[str, ...] = ()


class Settings(Config):
    workdir: Workdir | None = None
    agent_user: User = ""
    verifier_user: User = ""
    env: EnvVars = {}
    verifier_env: EnvVars = {}
    solution_env: EnvVars = {}
    healthcheck: Healthcheck | None = None
    dockerfile: Startup = Startup()


def _from_json(value: Any) -> Any:
    return Settings.model_validate_json(value) if isinstance(value, str) else value


class HarborMetadata(TaskMetadata):
    format_version: Literal[1]
    instruction: str = ""
    # As JSON text, since parquet would give every row the variables of all rows, and cannot hold an empty mapping.
    settings: Annotated[Settings, BeforeValidator(_from_json)] = Settings()
    build: str | None = None  # a Dockerfile and its context
    files: str | None = None  # for the working folder
    tests: str
    solution: str | None = None

    @field_validator("build", "files", "tests", "solution")
    @classmethod
    def _unpacks(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is not None:
            tree, needed = unpack(text), {"build": "Dockerfile", **SCRIPTS}.get(info.field_name or "")
            if needed and needed not in tree:
                raise ValueError(f"has no {needed}. Run the preprocess command again.")
        return text


def fill(variables: Mapping[str, str], table: str) -> dict[str, str]:
    """A value that is all `${NAME}` or `${NAME:-default}` comes from the host, if the user granted that name."""
    filled = dict(variables)
    for name, value in variables.items():
        if found := _TEMPLATE.fullmatch(value):
            given = os.environ.get(GRANTED + found[1], found[2])
            if given is None:
                raise BadInput(
                    f"[{table}.env] {name} asks for the variable {found[1]!r:.100}. A task reads only what you grant "
                    f"it: set {GRANTED}{found[1]:.100}."
                )
            filled[name] = given
    return filled


def hide_granted(output: bytes) -> bytes:
    for name, value in os.environ.items():
        if name.startswith(GRANTED) and len(value) >= 8:
            output = output.replace(os.fsencode(value), b"[hidden]")
    return output
