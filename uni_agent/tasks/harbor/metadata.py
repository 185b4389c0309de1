"""What a row holds of a Harbor task. Its timeouts, resources, image and network are the row's usual keys."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from uni_agent.errors import BadInput
from uni_agent.schema import Amount, Config, Count, EnvVars, Seconds, Text
from uni_agent.tasks.base import TaskMetadata
from uni_agent.tasks.harbor.archive import unpack

FORMAT_VERSION = 1
SCRIPTS = {"tests": "test.sh", "solution": "solve.sh"}
GRANTED = "UNI_AGENT_TASK_ENV_"  # the only variables of the host that a task can read start with this
MAX_REMEMBERED = 65536
_valid_archives: set[tuple[str | None, bytes]] = set()  # by field and digest: a run reads each row more than once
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


def _artifact_path(path: str) -> str:
    if not path.isprintable() or ".." in path.split("/") or not path.strip("/."):
        raise ValueError("must be the path of a file or folder below '/', with no '..'.")
    return posixpath.normpath("/" + path.lstrip("/"))


class Artifact(Config):
    source: Annotated[str, AfterValidator(_artifact_path)]
    exclude: tuple[str, ...] = ()


class CollectHook(Config):
    """A command that runs in the agent's sandbox once the agent has stopped."""

    command: str
    timeout_sec: Seconds = 60
    user: User = ""


class SeparateVerifier(Config):
    """The tests' own sandbox. With neither `image` nor `builds_tests`, it is a fresh copy of the agent's."""

    image: str | None = None  # one that holds the tests
    builds_tests: bool = False  # tests/ is the build context of such an image
    workdir: Workdir | None = None
    env: EnvVars = {}
    resources: dict[Annotated[str, Field(pattern="^(cpu|memory_gb|disk_gb)$")], Amount] = {}
    dockerfile: Startup = Startup()
    artifacts: tuple[Artifact, ...] = ()


class Settings(Config):
    workdir: Workdir | None = None
    agent_user: User = ""
    verifier_user: User = ""
    env: EnvVars = {}
    verifier_env: EnvVars = {}
    solution_env: EnvVars = {}
    healthcheck: Healthcheck | None = None
    collect: tuple[CollectHook, ...] = ()
    separate_verifier: SeparateVerifier | None = None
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
    tests: str | None = None  # absent if the verifier's image has them
    solution: str | None = None

    @field_validator("build", "files", "tests", "solution")
    @classmethod
    def _unpacks(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is None:
            return None
        key = info.field_name, hashlib.sha256(text.encode(errors="replace")).digest()
        if key not in _valid_archives:
            settings, needed = info.data.get("settings"), {"build": "Dockerfile", **SCRIPTS}.get(info.field_name or "")
            if needed == "test.sh" and settings and settings.separate_verifier:
                needed = "Dockerfile" if settings.separate_verifier.builds_tests else needed
            if needed not in {None, *unpack(text)}:
                raise ValueError(f"has no {needed}. Run the preprocess command again.")
            if len(_valid_archives) < MAX_REMEMBERED:
                _valid_archives.add(key)
        return text

    @model_validator(mode="after")
    def _has_tests(self) -> HarborMetadata:
        separate = self.settings.separate_verifier
        if self.tests is None and not (separate and separate.image):
            raise ValueError("has no tests. Run the preprocess command again.")
        return self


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


def tail(output: bytes) -> str:
    """The end of a command's output, for a message."""
    return hide_granted(output)[-2000:].decode(errors="replace").strip()
