"""Reads an engine server's HTTP reply, whole or streamed, and turns its errors into ours."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
import orjson

from uni_agent import sse
from uni_agent.gateway.engines import EngineError, Overflow

# An event costs the engine, the gateway and the client far more than a token in it, so we ask for several in each.
STREAM_INTERVAL = 16
_CLOSE_EVENTS = 0.05  # seconds
_LONGEST_PAUSE = 0.2  # seconds between two reads of a stream
_PAUSE_SHARE = 0.15  # of the time since the stream's first event
_OVERFLOW_PHRASES = (
    "maximum context length",
    "longer than the maximum model length",
    "longer than the model's context length",
    "exceeds the maximum allowed length",
    "cannot be greater than max_model_len",
    "max_tokens must be at least 1",  # we never send 0: vLLM has lowered it to what a full context leaves
)
_STATED_LIMIT = re.compile(r"(?:(?:context|model|allowed) length (?:is |of |\()|max_model_len=)(\d+)")
_ECHO = b'"prompt_token_ids":'


class ReplicaError(EngineError):
    """This replica failed, so the request may be sent to another."""


class Unavailable(ReplicaError):
    """It says that it can serve nothing just now, as a router with no engine behind it does."""


async def read_events(response: aiohttp.ClientResponse) -> AsyncGenerator[list[bytes], None]:
    """The data of a reply's events, as many at a time as have arrived. An unstreamed reply is one event.

    Events that follow each other closely, as from a server that ignores STREAM_INTERVAL, are left to gather in the
    socket between two reads."""
    if response.status != 200:
        raise failure(response.status, (await response.content.read(4096)).decode(errors="replace"))
    if response.content_type == "application/json":
        yield [await response.read()]
        return
    reader, began, waited_from = sse.EventReader(), 0.0, time.monotonic()
    while chunk := await response.content.readany():
        if events := [data for data in reader.feed(chunk) if data != sse.DONE]:
            yield events
            now = time.monotonic()
            began = began or now
            if now - waited_from < _CLOSE_EVENTS:
                await _pause(response, min(_LONGEST_PAUSE, _PAUSE_SHARE * (now - began)))
            waited_from = time.monotonic()


async def _pause(response: aiohttp.ClientResponse, seconds: float) -> None:
    transport = response.connection and response.connection.transport
    if seconds < 0.001 or not transport or not transport.is_reading():
        return
    transport.pause_reading()
    try:
        await asyncio.sleep(seconds)
    finally:
        if not transport.is_closing():
            transport.resume_reading()


def parse_event(data: bytes) -> Any:
    at = data.find(_ECHO) if len(data) > 4096 else -1  # vLLM sends the whole prompt back, which need not be parsed
    if at >= 0 and data[at + len(_ECHO) : at + len(_ECHO) + 2].lstrip().startswith(b"["):
        data = data[:at] + _ECHO + b"null" + data[data.index(b"]", at) + 1 :]
    event = orjson.loads(data)
    error = event.get("error") or (event if event.get("object") == "error" else None)
    if error:
        status = error.get("code") if isinstance(error, dict) else None
        raise failure(status if isinstance(status, int) else 500, str(error))
    return event


def failure(status: int, message: str) -> Exception:
    if any(words in message for words in _OVERFLOW_PHRASES):
        limit = _STATED_LIMIT.search(message)
        return Overflow(message, int(limit[1]) if limit else None)
    kind = ReplicaError if status >= 500 or status in (404, 408, 429) else EngineError
    kind = Unavailable if status in (502, 503, 504) else kind
    return kind(f"The engine answered {status}: {message[:500]}")
