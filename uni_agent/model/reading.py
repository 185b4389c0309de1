"""Reads one HTTP response to its end, streamed or whole, and judges the reply that it holds."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Protocol

import aiohttp

from uni_agent import jsontext, sse
from uni_agent.errors import Fault, Kind
from uni_agent.model.dialects import Dialect, Json, Reply
from uni_agent.model.dialects.base import MISSHAPEN, Stream, amount, ending_of
from uni_agent.model.endpoint import Endpoint
from uni_agent.model.refusals import Refused

MAX_REPLY = 64 << 20
MAX_STREAM = 1 << 30  # each token has an event, which is about a hundred times its size
COST_HEADER = "x-litellm-response-cost"


class Listener(Protocol):
    """Follows the streams of one call, to pass them on."""

    @property
    def committed(self) -> bool:
        """Whether a part of a reply has been passed on, so that the request cannot be sent again."""

    def begin(self) -> None:
        """A response begins. What came of earlier ones is void."""

    async def take(self, events: list[Json], stream: Stream, wrote: bool) -> None:
        """The events that have just arrived, and whether the model wrote anything in them."""


class Reading:
    def __init__(
        self, endpoint: Endpoint, dialect: Dialect, on_token: Callable[[], None], listener: Listener | None
    ) -> None:
        self._endpoint = endpoint
        self._dialect = dialect
        self._on_token = on_token
        self._listener = listener
        self._last = b""  # for an error message

    async def read(self, response: aiohttp.ClientResponse) -> Reply:
        """Raises a Fault if the response holds an error, or no reply. A bad ending is left to the caller."""
        if self._listener:
            self._listener.begin()
        while (first := await response.content.readany()).isspace():  # OpenRouter's keep-alive before a body
            pass
        try:
            if _is_stream(response.content_type, first.lstrip()):
                stream = await self._read_events(response, first)
                reply, complete = self._dialect.read(stream.body()), stream.complete
            else:
                reply, complete = self._dialect.read(self._parse(await read_body(response, first))), True
        except MISSHAPEN:
            raise Fault(
                Kind.MODEL_SERVER, f"{self._endpoint} sent no reply of /{self._dialect.route}: {self}"
            ) from None
        reply.ending = ending_of(reply, complete)
        if reply.usage.cost is None and COST_HEADER in response.headers:
            reply.usage = dataclasses.replace(reply.usage, cost=amount(response.headers[COST_HEADER]))
        return reply

    async def _read_events(self, response: aiohttp.ClientResponse, chunk: bytes) -> Stream:
        stream, reader, size = self._dialect.stream(), sse.EventReader(), 0
        while True:
            datas = reader.feed(chunk)
            events = [self._parse(data) for data in datas if data != sse.DONE]
            if wrote := sum(map(stream.feed, events)) > 0:
                self._on_token()
            if len(events) < len(datas):
                stream.complete = stream.closing = True
            if self._listener:
                await self._listener.take(events, stream, wrote)
            if not chunk or stream.complete:
                await _finish(response)
                return stream
            size += len(chunk := await response.content.readany())
            if size > MAX_STREAM:
                raise Fault(Kind.MODEL_SERVER, f"{self._endpoint} streamed more than {MAX_STREAM >> 20} MiB")

    def _parse(self, data: bytes) -> Json:
        self._last = data
        body: Json = jsontext.loads(data, None)
        if error := self._dialect.error(body):
            raise Refused.inside(self._endpoint, error)
        return body

    def __str__(self) -> str:
        start = self._endpoint.redact(self._last[:65536])[:300]
        return " ".join(start.decode(errors="replace").split()) or "it was empty"


def _is_stream(content_type: str, start: bytes) -> bool:
    """Proxies give a stream the content type of a body, and the reverse."""
    if content_type == "text/event-stream":
        return not start.startswith(b"{")
    return start.startswith((b"data:", b"event:", b":"))


async def _finish(response: aiohttp.ClientResponse) -> None:
    """Read the end of the HTTP body, so that the connection can serve again. A server may also never send it."""
    if not response.content.is_eof():
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(1):
                await response.content.wait_eof()


async def read_body(response: aiohttp.ClientResponse, first: bytes = b"") -> bytes:
    body = bytearray(first)
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > MAX_REPLY:
            raise Fault(Kind.MODEL_SERVER, f"the endpoint's reply is larger than {MAX_REPLY >> 20} MiB")
    return bytes(body)
