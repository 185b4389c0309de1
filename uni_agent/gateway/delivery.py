"""Writes a reply to its client, whole or as a stream."""

from __future__ import annotations

import asyncio
import contextlib

import orjson
from aiohttp import web

from uni_agent.gateway.conversation import ApiError
from uni_agent.gateway.exchange import Exchange
from uni_agent.gateway.wire import Wire

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Delivery:
    """A stream's headers are sent with its first event or keep-alive, so an early failure gets its own HTTP status."""

    def __init__(self, http: web.Request, wire: Wire) -> None:
        self._http = http
        self._wire = wire
        self._stream: web.StreamResponse | None = None
        self._writing = asyncio.Lock()

    async def whole(self, exchange: Exchange) -> web.StreamResponse:
        async with contextlib.aclosing(exchange.events()) as batches:
            async for events in batches:
                for event in events:
                    self._wire.add(event)
        response = web.Response(body=orjson.dumps(self._wire.whole(exchange.ending)), content_type="application/json")
        with exchange.delivering():
            await response.prepare(self._http)
            await response.write_eof()
        return response

    async def streamed(self, exchange: Exchange, keep_alive: float) -> web.StreamResponse:
        pings = asyncio.create_task(self._keep_alive(keep_alive))
        try:
            async with contextlib.aclosing(exchange.events()) as batches:
                async for events in batches:
                    async with self._writing:
                        stream = await self._open()
                        await stream.write(b"".join(map(self._wire.add, events)))
        finally:
            pings.cancel()
        stream = await self._open()
        with exchange.delivering():
            await stream.write_eof(self._wire.end(exchange.ending))
        return stream

    async def send_error(self, problem: ApiError) -> web.StreamResponse:
        if self._stream is None:
            return error_response(type(self._wire), problem)
        with contextlib.suppress(ConnectionError):
            await self._stream.write_eof(self._wire.fail(problem))
        return self._stream

    async def _open(self) -> web.StreamResponse:
        if self._stream is None:
            self._stream = web.StreamResponse(headers=_STREAM_HEADERS)
            await self._stream.prepare(self._http)
            await self._stream.write(self._wire.begin())
        return self._stream

    async def _keep_alive(self, interval: float) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(interval)
                async with self._writing:
                    stream = await self._open()
                    await stream.write(self._wire.ping())


def error_response(wire: type[Wire], problem: ApiError) -> web.Response:
    # Without this header Claude Code tries even a wrong key eleven times.
    headers = {"x-should-retry": "false"} if problem.status < 500 else None
    body = orjson.dumps(wire.error(problem))
    return web.Response(status=problem.status, body=body, content_type="application/json", headers=headers)
