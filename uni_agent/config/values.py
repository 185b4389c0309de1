"""Rows and sampling values that a program passes in, which no file reader has checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from uni_agent.config.models import RolloutConfig
from uni_agent.errors import BadInput, choices
from uni_agent.files import MAX_DEPTH
from uni_agent.model import ModelConfig
from uni_agent.schema import Config, parse

# The keys of `sampling` that are fields of `agent.model`.
MODEL_FIELDS = ("temperature", "top_p", "top_k", "max_tokens_per_turn", "max_total_tokens")


class ExtraSampling(Config):
    """The keys of `sampling` that go into `agent.model.extra_body`."""

    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


EXTRA_BODY = tuple(ExtraSampling.model_fields)


def checked_row(row: object, place: str) -> dict[str, Any]:
    """A copy of the row in plain Python values, as if it had been read from a file."""
    if not isinstance(row, Mapping):
        raise BadInput(f"{place} is a {type(row).__name__}. Give each row as a dict, as in a data file.")
    return dict(plain_value(row, place))


def plain_value(value: Any, place: str, depth: int = MAX_DEPTH) -> Any:
    """A copy with dicts and lists only. Values that went through pandas hold NumPy's arrays and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadInput(f"{place} holds text that is not valid Unicode. Decode it as UTF-8.") from None
    if not isinstance(value, Mapping | list | tuple):
        return value
    if not depth:
        raise BadInput(f"{place}: nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        return {key: plain_value(each, place, depth - 1) for key, each in value.items()}
    return [plain_value(each, place, depth - 1) for each in value]


def with_sampling(config: RolloutConfig, sampling: Mapping[str, Any] | None) -> RolloutConfig:
    """The config with these values over those of `agent.model`. `max_tokens` means `max_tokens_per_turn`."""
    if not sampling:
        return config
    if not isinstance(sampling, Mapping):
        raise BadInput('sampling must be a dict, such as {"temperature": 0.7}.')
    values = {"max_tokens_per_turn" if key == "max_tokens" else key: each for key, each in sampling.items()}
    for key in values.keys() - {*MODEL_FIELDS, *EXTRA_BODY}:
        raise BadInput(f"sampling: unknown key '{key}'. {choices(str(key), [*MODEL_FIELDS, *EXTRA_BODY])}")
    values = plain_value(values, "sampling")
    caps = ("max_tokens", "max_completion_tokens", "max_output_tokens") if "max_tokens_per_turn" in values else ()
    extra = {key: each for key, each in config.agent.model.extra_body.items() if key not in (*values, *caps)}
    changes = {key: values.pop(key) for key in MODEL_FIELDS if key in values}
    changes["extra_body"] = extra | parse(ExtraSampling, values, "sampling").model_dump(exclude_unset=True)
    checked = parse(ModelConfig, changes, "sampling")
    model = config.agent.model.model_copy(update={key: getattr(checked, key) for key in changes})
    config = dataclasses.replace(config, agent=config.agent.model_copy(update={"model": model}))
    config.make_agent().sandbox_spec(config.sandbox)  # an agent that cannot pass such values on refuses them here
    return config
