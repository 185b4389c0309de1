"""The settings of a run. Each is a flag of `uni-agent run` and a keyword of `uni_agent.run`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from uni_agent.errors import BadInput
from uni_agent.results import layout
from uni_agent.results.default_folder import default_log_dir
from uni_agent.schema import Config, Count, KeyProblem, Model, Seconds, parse

PathText = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]

ENVIRONMENT = {
    "data_path": "DATA_PATH",
    "base_url": "BASE_URL",
    "model": "MODEL",
    "api_key": "API_KEY",
    "concurrency": "GLOBAL_CONCURRENCY",
    "workers": "NUM_WORKERS",
}


class RunOptions(Config):
    data_path: PathText
    task_config: PathText
    base_url: str | None = None
    model: str | None = None
    api_key: str | None = Field(None, repr=False)
    concurrency: Count = 128
    limit: Count | None = None
    n: Count = Field(1, le=10_000)
    instance_ids: list[str] = []
    log_dir: PathText = Field(default_factory=default_log_dir)
    result_path: PathText | None = None
    set: list[str] = []
    run_id: str = Field(default_factory=layout.new_run_id)
    workers: int | None = Field(None, ge=0)
    attempts: Count = 3
    outage_timeout: Seconds = 600

    @field_validator("data_path", "task_config", "base_url", "model", "set")
    @classmethod
    def _can_be_stored(cls, value: Any) -> Any:
        try:
            "".join(value or ()).encode()
        except UnicodeEncodeError:
            raise ValueError("holds bytes that are not UTF-8. Type it again, or rename the file.") from None
        return value

    @property
    def log_folder(self) -> Path | None:
        return Path(self.log_dir).expanduser().absolute() if self.log_dir else None


def parse_options(model: type[Model], given: dict[str, Any]) -> Model:
    """Validate what was given; the environment fills in what was not."""
    values = {name: value for name, value in given.items() if value is not None}
    inherited = {name: var for name, var in ENVIRONMENT.items() if name not in values and os.environ.get(var)}
    inherited = {name: var for name, var in inherited.items() if name in model.model_fields}
    try:
        return parse(model, {**{name: os.environ[var] for name, var in inherited.items()}, **values})
    except KeyProblem as problem:
        name = problem.key.partition(".")[0]
        flag = inherited.get(name) or f"--{name.replace('_', '-')}"
        raise BadInput(f"{flag}: {problem.problem}" if name else problem.problem) from None
