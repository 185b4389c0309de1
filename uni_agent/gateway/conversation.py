"""Requests, replies and errors in the internal form that every wire format is converted to and from."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from uni_agent import jsontext

Json = dict[str, Any]
_HOLDS_SAMPLED_ID = re.compile("call_[0-9a-f]{24}_((?:[0-9a-f]{2})+)")


@dataclass(slots=True)
class Call:
    """A tool call that a parser has read from a reply."""

    name: str
    arguments: Json | str  # JSON text stays unparsed until it is needed: most of it is history
    id: str = ""

    def parsed(self) -> Json:
        if isinstance(self.arguments, dict):
            return self.arguments
        try:
            value = jsontext.loads(self.arguments.strip() or "{}")
        except ValueError:
            value = None
        return value if isinstance(value, dict) else {"input": self.arguments}


def new_call_id(sampled: str = "") -> str:
    """An id that no other call has. It holds the one that the model wrote, if any, which its result must show."""
    return "call_" + secrets.token_hex(12) + (f"_{sampled.encode().hex()}" if sampled else "")


def sampled_call_id(call_id: str) -> str:
    found = _HOLDS_SAMPLED_ID.fullmatch(call_id)
    return bytes.fromhex(found[1]).decode(errors="replace") if found else call_id


@dataclass(slots=True)
class Message:
    role: str  # system, user, assistant or tool
    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str = ""
    joined: bool = False  # a further text block of the previous message; clients merge and split these between turns


@dataclass(slots=True)
class Request:
    messages: list[Message]
    tools: list[Json]  # as Chat Completions writes them, which is what templates expect
    model: str = ""
    stream: bool = False
    sampling: Json = field(default_factory=dict)
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    may_call: bool = True
    template_kwargs: Json = field(default_factory=dict)
    instructions: int = 0  # how many of the first messages came from outside the body's list of messages

    def __post_init__(self) -> None:
        for index, message in enumerate(self.messages):
            if len(message.calls) > 1:
                self._sort_results(index + 1, {call.id: at for at, call in enumerate(message.calls)})

    def _sort_results(self, start: int, order: dict[str, int]) -> None:
        """Most templates show results by position, so they go in the calls' order. One that names no call stays put."""
        messages, places = self.messages, []
        for at in range(start, len(messages)):
            if messages[at].role == "assistant":
                break
            if messages[at].role == "tool" and messages[at].call_id in order:
                places.append(at)
        results = sorted((messages[at] for at in places), key=lambda result: order[result.call_id])
        for at, result in zip(places, results, strict=True):
            messages[at] = result


@dataclass(slots=True)
class TextDelta:
    kind: Literal["text", "reasoning"]
    text: str


Event = TextDelta | Call


@dataclass(slots=True)
class ReplyEnd:
    reason: Literal["stop", "calls", "length"]
    tokens: int
    reasoning_tokens: int
    stop_text: str | None
    seconds: float = 0  # for which the engine wrote; 0 if it did not stream
    cached_tokens: int = 0  # of the prompt; 0 if the engine does not say
    unreadable_calls: int = 0

    def extra_usage(self) -> Json:
        """Our own keys of `usage`. By the first, the agent's clock counts the writing of held-back calls."""
        timing = {"writing_seconds": round(self.seconds, 2)} if self.seconds >= 0.05 else {}
        return timing | ({"unreadable_calls": self.unreadable_calls} if self.unreadable_calls else {})


class ApiError(Exception):
    """An HTTP error for the client. Each wire format has its own JSON form for it."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code


class PromptTooLong(ApiError):
    def __init__(self, tokens: int, limit: int) -> None:
        self.tokens = tokens
        self.limit = limit
        super().__init__(
            f"This model's maximum context length is {self.limit} tokens. However, your messages resulted in "
            f"{tokens} tokens, which leaves no room for a reply. Please reduce the length of the messages.",
            code="context_length_exceeded",
        )
