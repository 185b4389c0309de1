"""The settings of a service. Each field is a keyword of `Service` and of `uni_agent.run`, and a command-line flag."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from uni_agent.errors import BadInput
from uni_agent.files import user_path
from uni_agent.results import layout
from uni_agent.results.default_folder import default_log_dir
from uni_agent.schema import Config, Count, KeyProblem, Model, Seconds, parse
from uni_agent.usage import Prices

MAX_GATEWAYS = 256


@dataclass(frozen=True)
class Flag:
    """How a field is given on the command line."""

    metavar: str | None  # None for a switch, which takes no value
    help: str
    env: str | None = None  # the environment variable that is read when the flag is absent
    aliases: tuple[str, ...] = ()
    repeated: bool = False
    many: bool = False  # it takes several values at once


def flags_of(options: type[BaseModel]) -> dict[str, Flag]:
    fields = options.model_fields.items()
    return {name: each for name, field in fields for each in field.metadata if isinstance(each, Flag)}


def check_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds bytes that are not UTF-8. Type it again, or rename the file.") from None
    return text


def _fspath(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StoredText = Annotated[str, AfterValidator(check_utf8)]  # it goes into the journal, which is JSON
PathText = Annotated[str, BeforeValidator(_fspath)]


class GatewayOptions(Config):
    """Giving any of these sends the rollouts through gateways, which keep exact tokens."""

    model_path: Annotated[PathText | None, Flag("M", "the checkpoint: a Hugging Face id or a folder")] = None
    engine: Annotated[str, Flag("NAME", "the inference engine: vllm (the default), sglang, cpu or module:Class")] = (
        "vllm"
    )
    engine_url: Annotated[
        Sequence[str],
        BeforeValidator(_listed),
        Flag(
            "URL", "an engine's root URL; repeat it for each replica. UNI_AGENT_ENGINE_KEY holds its key", repeated=True
        ),
    ] = ()
    tool_parser: Annotated[
        str | None,
        Flag("NAME", "a vLLM parser's name or module:Class (default: chosen from the checkpoint) [env: TOOL_PARSER]"),
    ] = Field(default_factory=lambda: os.environ.get("TOOL_PARSER") or None)
    gateway_count: Annotated[
        Count | None, Flag("N", "gateway processes (default: one for each 64 rollouts in flight, at most 4)")
    ] = Field(None, le=MAX_GATEWAYS)
    max_model_len: Annotated[Count | None, Flag("N", "use a context length below the engine's")] = None
    chat_template: Annotated[
        PathText | None, Flag("FILE", "a Jinja chat template to use in place of the checkpoint's")
    ] = None


class ServiceOptions(GatewayOptions):
    base_url: Annotated[
        StoredText | None, Flag("URL", "the model API, such as http://localhost:8000/v1", "BASE_URL")
    ] = None
    model: Annotated[StoredText | None, Flag("NAME", "the model's name at that API", "MODEL")] = None
    api_key: Annotated[
        str | None, Flag("KEY", "the API's key; prefer the variable, since a flag shows in the process list", "API_KEY")
    ] = Field(None, repr=False)
    set: Annotated[
        list[StoredText], Flag("KEY=VALUE", "override a value of the task config; may be repeated", repeated=True)
    ] = []
    concurrency: Annotated[
        Count, Flag("N", "the maximum number of rollouts in flight, over all workers", "GLOBAL_CONCURRENCY")
    ] = 128
    workers: Annotated[
        int | None, Flag("N", "the number of Ray workers; by default, Ray is used only inside a Ray job", "NUM_WORKERS")
    ] = Field(None, ge=0)
    attempts: Annotated[Count, Flag("N", "the maximum number of attempts for a rollout that meets faults")] = 3
    outage_timeout: Annotated[Seconds, Flag("S", "seconds to wait for an endpoint that has gone down")] = 600
    cache_tokens: Annotated[
        int | None, Flag("N", "each replica's KV cache in tokens (default: ask the engine); 0 turns scheduling off")
    ] = Field(None, ge=0)
    price_input: Annotated[float | None, Flag("X", "dollars for a million prompt tokens")] = Field(None, ge=0)
    price_cached: Annotated[
        float | None, Flag("X", "dollars for a million cached prompt tokens (default: --price-input)")
    ] = Field(None, ge=0)
    price_output: Annotated[float | None, Flag("X", "dollars for a million output tokens")] = Field(None, ge=0)
    metrics_port: Annotated[int | None, Flag("P", "serve Prometheus metrics on this port")] = Field(
        None, ge=0, le=65535
    )
    metrics_host: Annotated[str, Flag("H", "the address for --metrics-port (default: 127.0.0.1)")] = "127.0.0.1"
    pause_timeout: Seconds = 3600  # only a program can pause, so this has no flag
    log_dir: Annotated[
        PathText,
        Flag("DIR", "the log folder (default: ~/.local/state/uni-agent/logs); '' for none [env: UNI_AGENT_LOG_DIR]"),
    ] = Field(default_factory=default_log_dir)
    run_id: Annotated[
        str, Flag("ID", "the run's name (default: a new one); the same id and --log-dir resume a run")
    ] = Field(default_factory=layout.new_run_id)

    @model_validator(mode="after")
    def _prices_are_complete(self) -> Self:
        given = {self.price_input, self.price_cached, self.price_output} != {None}
        if given and None in (self.price_input, self.price_output):
            raise ValueError("give both --price-input and --price-output, or no price. A price may be 0.")
        return self

    @property
    def prices(self) -> Prices | None:
        if self.price_input is None or self.price_output is None:
            return None
        cached = self.price_input if self.price_cached is None else self.price_cached
        return Prices(self.price_input, cached, self.price_output)

    @property
    def log_folder(self) -> Path | None:
        return user_path(self.log_dir).absolute() if self.log_dir else None


def parse_options(options: type[Model], given: dict[str, Any]) -> Model:
    """Validate what was given. Environment variables fill in what was not, and None counts as not given."""
    values = {name: value for name, value in given.items() if value is not None}
    if "base_url" in values and (for_gateway := values.keys() & GatewayOptions.model_fields.keys()):
        flag = flag_name(min(for_gateway))
        raise BadInput(f"--base-url names a model API, and {flag} is for a run through gateways. Give one of them.")
    variables = {name: flag.env for name, flag in flags_of(options).items() if flag.env and name not in values}
    inherited = {name: os.environ[variable] for name, variable in variables.items() if os.environ.get(variable)}
    try:
        return parse(options, inherited | values)
    except KeyProblem as problem:
        name = problem.key.partition(".")[0]
        source = variables[name] if name in inherited else flag_name(name)
        raise BadInput(f"{source}: {problem.problem}" if name else problem.problem) from None


def flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"
