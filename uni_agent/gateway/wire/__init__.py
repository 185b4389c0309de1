"""The chat APIs. Each reads one request's body, and writes its reply whole or as server-sent events."""

from __future__ import annotations

from abc import ABC, abstractmethod

import orjson

from uni_agent.gateway.conversation import Ending, Event, Json, Refusal, Request


class Wire(ABC):
    request: Request
    prompt_tokens = 0

    @abstractmethod
    def __init__(self, body: Json) -> None:
        """Raises Refusal for a body that is not of this API."""

    @abstractmethod
    def begin(self) -> bytes:
        """The events that open a stream."""

    @abstractmethod
    def ping(self) -> bytes: ...

    @abstractmethod
    def add(self, event: Event) -> bytes:
        """Add to the reply, and return what a stream says of it."""

    @abstractmethod
    def end(self, ending: Ending) -> bytes:
        """The events that close a stream."""

    @abstractmethod
    def whole(self, ending: Ending) -> Json: ...

    @abstractmethod
    def fail(self, refusal: Refusal) -> bytes:
        """The events that close a stream that failed."""

    @staticmethod
    @abstractmethod
    def error(refusal: Refusal) -> Json: ...


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), orjson.dumps(data))
