"""The chat APIs. Each reads one request's body, and writes its reply whole or as server-sent events."""

from __future__ import annotations

from abc import ABC, abstractmethod

import orjson

from uni_agent.gateway.conversation import ApiError, Event, Json, ReplyEnd, Request


class Wire(ABC):
    request: Request
    prompt_tokens = 0
    history_key = ""  # of the list of messages, if clients only ever add to its end

    @abstractmethod
    def __init__(self, body: Json) -> None:
        """Raises ApiError for a body that is not of this API."""

    @abstractmethod
    def begin(self) -> bytes:
        """The events that open a stream."""

    @abstractmethod
    def ping(self) -> bytes: ...

    @abstractmethod
    def add(self, event: Event) -> bytes:
        """Add an event to the reply, and return the bytes that a stream sends for it."""

    @abstractmethod
    def end(self, ending: ReplyEnd) -> bytes:
        """The events that close a stream."""

    @abstractmethod
    def whole(self, ending: ReplyEnd) -> Json: ...

    @abstractmethod
    def fail(self, problem: ApiError) -> bytes:
        """The events that close a stream that failed."""

    @staticmethod
    @abstractmethod
    def error(problem: ApiError) -> Json: ...


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), orjson.dumps(data))
