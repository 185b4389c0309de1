"""Config models: they refuse unknown keys, and their errors name the key and the fix."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from uni_agent.errors import BadInput, choices

Model = TypeVar("Model", bound=BaseModel)


class KeyProblem(BadInput):
    """A wrong value at a dotted key. Whoever knows the file and the row adds them."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}" if self.key else self.problem


class Config(BaseModel):
    """The base of every config: frozen, and strict about keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), defer_build=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and cls.model_config.get("extra") == "forbid":
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {choices(str(key), cls.model_fields)}")
        return data


def parse(model: type[Model], data: Any, key: str = "") -> Model:
    """Validate `data`, which stands at the dotted `key`. The error never quotes a value, since one may be a secret."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "missing":
            problem = "is missing. Add it."
        elif first["input"] is None and first["loc"] and first["type"] != "value_error":
            problem = "has no value. Give it one, or remove the key."
        elif first["type"] == "model_type":
            problem = "must be a mapping of keys to values."
        raise KeyProblem(".".join(str(part) for part in (key, *first["loc"]) if part != ""), problem) from None


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _check_variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"'{name}' is not a variable name. Use letters, digits and underscores.")
        if "\0" in value:
            raise ValueError(f"the value of {name} holds a NUL character. Remove it.")
    return variables


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false.")
    return value


Text = Annotated[str, BeforeValidator(_as_text)]
EnvVars = Annotated[dict[str, Text], AfterValidator(_check_variables)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(gt=0)]
Seconds = Amount
