"""Answers the requests that come out of a sandbox. Only the model's routes are passed on, through the link."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import re
import secrets
from collections.abc import Mapping

import orjson
from aiohttp import web

from uni_agent import jsontext
from uni_agent.errors import Fault, Kind
from uni_agent.model.chat import garbled_names, renamed
from uni_agent.model.conversation import MAIN
from uni_agent.model.dialects import BY_ROUTE, Dialect, Ending, Json
from uni_agent.model.dialects.base import MAX_CUT_OFFS
from uni_agent.model.dialects.responses import with_note_for_codex
from uni_agent.model.link import ModelLink
from uni_agent.model.playback import Playback
from uni_agent.model.refusals import Refused
from uni_agent.model.request import Request

MAX_REQUEST = 64 << 20
MAX_DEPTH = 200  # orjson writes no more than 255 levels
CLIENT_BACKOFF = 30  # the most seconds that a client is taken to wait before it asks again
COUNT = "messages/count_tokens"
ROUTES = {f"/v1/{route}": route for route in (*BY_ROUTE, COUNT)}
PASSED_HEADERS = re.compile(
    r"accept|user-agent|anthropic-(beta|version)|openai-beta|x-app|x-claude-code-[a-z-]+|x-openai-subagent"
)
NEVER_THE_AGENTS = (Kind.OUTAGE, Kind.MODEL_AUTH)  # no request can bring these about by what it holds


class Relay:
    def __init__(self, link: ModelLink) -> None:
        self.link = link
        self.key = f"tunnel-{secrets.token_hex(16)}"  # a third party's sandboxes may share their loopback
        self.fault: Fault | None = None  # why the agent's latest request for a reply failed, if it did
        self._backing_off = contextlib.ExitStack()  # stops the clock from a broken reply until the client asks again
        self._cut_offs = 0  # in a row
        self._garbled: set[str] = set()  # tool names that the model wrote, and that must not go back to the endpoint
        # Set once the endpoint has outlasted our retries. No request goes out after that.
        self.given_up: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        route = ROUTES.get(http.raw_path.partition("?")[0])
        if http.method != "POST" or not route:
            return _error(404, f"the tunnel serves only POST to {', '.join(ROUTES)}")
        if not self._has_key(http):
            return _error(401, "the tunnel's key is missing or wrong")
        if self.given_up.done():
            return _refusal(self.given_up.result(), route)
        if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await _read_json(http)
        if isinstance(body, web.Response):
            return body
        headers = {
            name.lower(): value
            for name, value in http.headers.items()
            if PASSED_HEADERS.fullmatch(name.lower()) and value.isascii() and value.isprintable()
        }
        if model := (await self.link.server(route)).model:
            body["model"] = model
        if route == COUNT:
            return await self._count(body, headers)
        return await self._forward(http, BY_ROUTE[route], body, headers)

    def _has_key(self, http: web.BaseRequest) -> bool:
        given = http.headers.get("Authorization", "").removeprefix("Bearer "), http.headers.get("x-api-key", "")
        return any(hmac.compare_digest(key.encode(errors="replace"), self.key.encode()) for key in given)

    async def _count(self, body: Json, headers: Mapping[str, str]) -> web.Response:
        try:
            answer = await self.link.count_tokens(COUNT, orjson.dumps(body), headers)
        except Fault as fault:
            return _refusal(fault, COUNT)
        return web.Response(body=answer.body, content_type=answer.content_type)

    def _request(self, dialect: Dialect, body: Json, headers: Mapping[str, str]) -> Request:
        """The task config's values hold, whatever the client asks for."""
        config = self.link.config
        extra = {key: value for key, value in config.extra_body.items() if key not in dialect.streaming}
        if any(key in extra for key in dialect.cap_keys):
            body = {key: value for key, value in body.items() if key not in dialect.cap_keys}
        if self._garbled and not self.link.endpoint.direct and dialect.history_key in body:  # a gateway takes any name
            body = body | {dialect.history_key: renamed(body[dialect.history_key], self._garbled)}
        streaming = dialect.streaming if body.get("stream") else {}
        request = Request.of(dialect, body | streaming | config.sampling() | extra, headers)
        if cap := config.max_tokens_per_turn:
            request.cap = min(request.cap or cap, cap)
        return request

    async def _forward(
        self, http: web.BaseRequest, dialect: Dialect, body: Json, headers: Mapping[str, str]
    ) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def write(data: bytes) -> None:
            with contextlib.suppress(ConnectionError):  # the client has left, which cancels this handler
                await stream.prepare(http)
                await stream.write(data)

        self._backing_off.close()
        asked = self.link.conversations.asked(dialect, body, headers)
        request = self._request(dialect, body, headers)
        request.aside, request.main = asked.aside, asked.thread == MAIN
        hide_usage = request.settings.get("stream_options") != body.get("stream_options")
        playback = Playback(dialect, bool(body.get("stream")), write, hide_usage)
        try:
            reply = await self.link.call(request, playback)
        except Fault as fault:
            self._failed(fault, asked.aside, playback.committed)
            if not playback.committed:
                return _refusal(fault, dialect.route)
            if http.transport:
                http.transport.close()  # so that the client asks again, and does not take the text for a whole reply
            return stream
        self.fault = self.fault if asked.aside else None
        self.link.conversations.answered(asked, reply)
        self._garbled |= garbled_names(reply, asked.tools)
        self._cut_offs = 0 if reply.ending is Ending.GOOD else self._cut_offs + 1
        is_codex = dialect.route == "responses" and headers.get("user-agent", "").startswith("codex")
        rest = playback.rest(reply, with_note_for_codex if is_codex and self._cut_offs < MAX_CUT_OFFS else list)
        if not playback.committed:
            return web.Response(body=rest, content_type=playback.content_type)
        await write(rest)
        return stream

    def _failed(self, fault: Fault, aside: bool, will_ask_again: bool) -> None:
        """A command of the agent's can send a request that is made to fail. That must not earn it a new attempt."""
        if aside and fault.kind not in NEVER_THE_AGENTS:
            self.link.log("side request", f"a request outside the agent's own loop failed: {fault}")
            self.link.meter.flag("side_request_failed")
            return
        self.fault = fault
        if will_ask_again:
            self._backing_off.enter_context(self.link.clock.paused())
            asyncio.get_running_loop().call_later(CLIENT_BACKOFF, self._backing_off.close)
        was_retried = (fault.policy.retry or fault.kind is Kind.CONTENT_FILTER) and not will_ask_again
        hopeless = fault.policy.halts or fault.kind is Kind.MODEL_TOOLS or was_retried
        if hopeless and not self.given_up.done():
            self.given_up.set_result(fault)


async def _read_json(http: web.BaseRequest) -> Json | web.Response:
    data = bytearray()
    while chunk := await http.content.readany():
        data += chunk
        if len(data) > MAX_REQUEST:
            return _error(413, f"the request is larger than {MAX_REQUEST >> 20} MiB")
    try:
        body = jsontext.loads(bytes(data), MAX_DEPTH)
    except ValueError as error:
        return _error(400, f"the request cannot be read as JSON: {error}")
    return body if isinstance(body, dict) else _error(400, "the request must be a JSON object")


def _refusal(fault: Fault, route: str) -> web.Response:
    if not isinstance(fault, Refused):
        return _error(502, "the model endpoint failed")
    if fault.overflow and route.startswith("messages") and b"prompt is too long" not in fault.body:
        return _error(400, "prompt is too long")  # each server has its own words, and clients know only these
    status = 400 if fault.status == 413 else max(fault.status, 400)  # Claude Code takes any 413 for a full context
    return web.Response(status=status, body=fault.body, headers=_FINAL)


_FINAL = {"Content-Type": "application/json", "x-should-retry": "false"}


def _error(status: int, message: str) -> web.Response:
    """In a shape that the clients of every wire format can read."""
    error = {"type": "api_error" if status >= 500 else "invalid_request_error", "message": message}
    return web.Response(status=status, body=orjson.dumps({"type": "error", "error": error}), headers=_FINAL)
