"""Tokens and money that model calls have used."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0  # the cached ones included
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost: float | None = None  # in dollars; None if it is not known

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    def __str__(self) -> str:
        cost = "" if self.cost is None else f", ${self.cost:,.{2 if self.cost >= 1 else 4}f}"
        prompt = f"{self.prompt_tokens:,} prompt tokens ({self.cached_tokens:,} cached)"
        return f"{prompt}, {self.completion_tokens:,} output{cost}"

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cost if other.cost is None else other.cost + (self.cost or 0),
        )


@dataclass(frozen=True)
class Prices:
    """In dollars for a million tokens."""

    input: float
    cached: float
    output: float

    def applied_to(self, usage: Usage) -> Usage:
        if (
            not usage.prompt_tokens and not usage.completion_tokens
        ):  # nothing was counted, which is not the same as free
            return usage
        cached = min(usage.cached_tokens, usage.prompt_tokens)
        cost = (
            (usage.prompt_tokens - cached) * self.input + cached * self.cached + usage.completion_tokens * self.output
        )
        return replace(usage, cost=cost / 1e6)
