"""The settings of a gateway, and the options of a session."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from uni_agent.errors import BadInput, choices
from uni_agent.gateway.checkpoint import read_checkpoint
from uni_agent.gateway.conversation import ApiError, Json
from uni_agent.gateway.engines import engine_class
from uni_agent.gateway.engines.replicas import HttpEngine
from uni_agent.gateway.logprobs import explain
from uni_agent.gateway.parsers import check_name
from uni_agent.gateway.wire.fields import SAMPLING, count, optional, read_sampling

if TYPE_CHECKING:
    from uni_agent.gateway.template import Template


@dataclass(frozen=True)
class Settings:
    """A gateway's settings. They can be pickled, to start the same gateway in other processes."""

    model_path: str
    tool_parser: str | None = None  # None: chosen from the checkpoint
    engine: str = "vllm"  # unused, as are the next two, when the gateway is given an Engine object
    engine_urls: Sequence[str] = ()
    engine_key: str | None = field(default=None, repr=False)
    admin_key: str = field(default_factory=lambda: secrets.token_urlsafe(32), repr=False)
    host: str = "127.0.0.1"
    port: int = 0
    public_host: str | None = None  # the host in `Gateway.url`, where others reach it by another name than `host`
    max_model_len: int | None = None
    chat_template: str | None = None  # a file to use in place of the checkpoint's template
    chat_template_kwargs: Json = field(default_factory=dict)
    session_ttl: float = 4 * 3600
    keep_alive: float = 5
    max_body_bytes: int = 32 * 2**20
    fallback_parser: str = "qwen3_coder"  # chosen if the chat template shows no calls

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise BadInput(f"--port must be from 0 to 65535, not {self.port}.")
        for name in ("max_model_len", "session_ttl", "keep_alive", "max_body_bytes"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise BadInput(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        for name in ("model_path", "admin_key", "host"):
            if not getattr(self, name):
                raise BadInput(f"The gateway's {name} must not be empty.")
        for url in self.engine_urls:
            if not _is_root(url):
                raise BadInput("Each --engine-url must be a server's root with no key in it, such as http://host:8000.")


def _is_root(url: str) -> bool:
    try:
        parts = urlsplit(url)
        plain = not ("@" in parts.netloc or parts.query or parts.fragment)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and plain
    except ValueError:
        return False


@dataclass(frozen=True)
class ChatFormat:
    """How a checkpoint's conversations are written and read."""

    template: Template
    parser: str
    max_model_len: int | None  # as the checkpoint states it


def load_format(settings: Settings) -> ChatFormat:
    """Raises BadInput if the chat template cannot be extended, or if the tool parser cannot read its calls."""
    from uni_agent.gateway.choosing import choose_parser
    from uni_agent.gateway.template import Template

    check_name(settings.tool_parser)
    checkpoint = read_checkpoint(settings.model_path, settings.chat_template)
    template = Template(checkpoint, settings.model_path)
    parser = choose_parser(template, settings.tool_parser, settings.fallback_parser, settings.model_path)
    return ChatFormat(template, parser, checkpoint.max_model_len)


def validate(settings: Settings, engine: bool = True) -> list[str]:
    """Raise BadInput for what would stop a gateway from starting, and return warnings. Loads no weights and opens
    no connection to an engine. With `engine=False`, the settings' engine is not looked at."""
    check_name(settings.tool_parser)
    if engine:
        engine_class(settings.engine).from_settings(settings)
    return load_format(settings).template.warnings


async def describe_logprobs(settings: Settings) -> str:
    """For `doctor`: which kind of logprobs the engine gives, and which flag changes it. Loads no weights."""
    engine = engine_class(settings.engine).from_settings(settings)
    if not isinstance(engine, HttpEngine):
        return explain(settings.engine, engine.logprobs_kind)
    try:
        await engine.start()
        return explain(settings.engine, await engine.measure_logprobs())
    finally:
        await engine.close()


@dataclass(frozen=True)
class SessionOptions:
    """The body of POST /sessions."""

    sampling_params: Json = field(default_factory=dict)  # these override the client's
    max_total_tokens: int | None = None  # a trajectory's prompt and response together
    max_tokens_per_turn: int | None = None
    max_prompt_tokens: int | None = None  # a trajectory's first prompt
    max_response_tokens: int | None = None  # all that follows it, tool results included
    replica: str | None = None  # the URL of the engine server to use while it is up; under verl, the sticky key

    @classmethod
    def read(cls, body: Json) -> SessionOptions:
        names = [each.name for each in fields(cls)]
        sampling = optional(body, "sampling_params", dict, {})
        for keys, known in ((body, names), (sampling, [*SAMPLING, "max_tokens", "logprobs"])):
            for key in keys:
                if key not in known:
                    raise ApiError(f"Unknown key '{key[:100]}'. {choices(key[:100], known)}")
        limits = {name: count(body, name) for name in names[1:-1]}
        caps = filter(None, (limits["max_tokens_per_turn"], count(sampling, "max_tokens")))
        limits["max_tokens_per_turn"] = min(caps, default=None)
        return cls(read_sampling(sampling), replica=optional(body, "replica", str, None), **limits)
