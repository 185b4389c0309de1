"""Answers the requests that come out of a sandbox. Only the model's routes are passed on."""

from __future__ import annotations

import asyncio
import functools
import hmac
import re
import secrets
from typing import Any

import aiohttp
import orjson
from aiohttp import web

from uni_agent.errors import Fault, Kind
from uni_agent.model import ModelLink, Refused
from uni_agent.model.client import ABORTED, read_body

MAX_REQUEST = 64 << 20
COUNT = "messages/count_tokens"
ROUTES = {f"/v1/{route}": route for route in ("chat/completions", "messages", COUNT, "responses")}
PASSED_HEADERS = re.compile(r"accept|user-agent|anthropic-(beta|version)|openai-beta|x-app|x-claude-code-[a-z-]+")


class Relay:
    def __init__(self, link: ModelLink) -> None:
        self.link = link
        self.key = f"tunnel-{secrets.token_hex(16)}"  # a sandbox with its network on may share loopback with others
        self.fault: Fault | None = None  # why the latest request for a reply failed, if it did
        # Set once the endpoint has outlasted our retries. No request goes out after that.
        self.given_up: asyncio.Future[Fault] = asyncio.get_running_loop().create_future()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        route = ROUTES.get(request.raw_path.partition("?")[0])
        if request.method != "POST" or not route:
            return _error(404, f"the tunnel serves only POST to {', '.join(ROUTES)}")
        if not self._has_key(request):
            return _error(401, "the tunnel's key is missing or wrong")
        if self.given_up.done():
            return _refusal(self.given_up.result(), route)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await _read_json(request)
        if isinstance(body, web.Response):
            return body
        try:
            data = orjson.dumps(self._with_settings(body, route))
        except orjson.JSONEncodeError:
            return _error(400, "the request is nested too deeply")
        return await self._forward(request, route, data)

    def _has_key(self, request: web.BaseRequest) -> bool:
        given = request.headers.get("Authorization", "").removeprefix("Bearer "), request.headers.get("x-api-key", "")
        return any(hmac.compare_digest(key.encode(errors="replace"), self.key.encode()) for key in given)

    def _with_settings(self, body: dict[str, Any], route: str) -> dict[str, Any]:
        """The run's model and the task config's sampling hold, whatever the client asks for."""
        config = self.link.config
        if self.link.endpoint.model_name:
            body["model"] = self.link.endpoint.model_name
        if route == COUNT:
            return body
        if cap := config.max_tokens_per_turn:
            key = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
            key = "max_output_tokens" if route == "responses" else key
            body[key] = min(asked, cap) if isinstance(asked := body.get(key), int) else cap
        return body | config.sampling() | config.extra_body

    async def _forward(self, request: web.BaseRequest, route: str, body: bytes) -> web.StreamResponse:
        headers = {
            name.lower(): value
            for name, value in request.headers.items()
            if PASSED_HEADERS.fullmatch(name.lower()) and value.isascii() and value.isprintable()
        }
        try:
            return await self.link.post(route, body, functools.partial(self._pass_on, request, route), headers)
        except Fault as fault:
            if route != COUNT:  # clients do without a count
                self.fault = fault
            if (fault.policy.halts or (fault.policy.retry and route != COUNT)) and not self.given_up.done():
                self.given_up.set_result(fault)
            return _refusal(fault, route)

    async def _pass_on(self, request: web.BaseRequest, route: str, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        """What this raises is retried, so once the client has had a byte it raises nothing."""
        streamed = reply.content_type == "text/event-stream"
        chunk = await (reply.content.readany() if streamed else read_body(reply))
        if not chunk:
            raise Fault(Kind.MODEL_SERVER, f"{self.link.endpoint} sent an empty reply")
        if not streamed and _reports_failure(loads(chunk)):
            said = " ".join(chunk[:300].decode(errors="replace").split())
            raise Fault(Kind.MODEL_SERVER, f"{self.link.endpoint} gave up on a reply: {said}")
        if route != COUNT:
            self.fault = None
        headers = {"Content-Type": reply.content_type}
        if not streamed:
            return web.Response(body=chunk, headers=headers)
        response = web.StreamResponse(headers=headers)
        try:
            await response.prepare(request)
            while chunk:
                await response.write(chunk)
                chunk = await reply.content.readany()
        except (aiohttp.ClientError, TimeoutError, ConnectionError):
            if request.transport and not request.transport.is_closing():
                self.fault = Fault(Kind.MODEL_CONNECTION, f"{self.link.endpoint} broke off in the middle of a reply")
                request.transport.close()
        return response


def _reports_failure(reply: Any) -> bool:
    """Whether a 200 holds an error, or what an engine had when it aborted. A client would take that for the model's."""
    match reply:
        case {"choices": [{"finish_reason": reason}, *_]}:
            return reason in ABORTED
        case {"error": error}:
            return bool(error)
    return False


async def _read_json(request: web.BaseRequest) -> dict[str, Any] | web.Response:
    data = bytearray()
    while chunk := await request.content.readany():
        data += chunk
        if len(data) > MAX_REQUEST:
            return _error(413, f"the request is larger than {MAX_REQUEST >> 20} MiB")
    body = loads(bytes(data))
    return body if isinstance(body, dict) else _error(400, "the request must be a JSON object")


def loads(data: bytes) -> Any:
    """JSON as programs in a sandbox write it, or None. Half a surrogate pair, left by cutting text, is replaced."""
    for mend in (False, True):
        try:
            return orjson.loads(_ESCAPE.sub(_whole_character, data) if mend else data)
        except orjson.JSONDecodeError:
            data = data.decode(errors="replace").encode()
    return None


_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


def _whole_character(escape: re.Match[bytes]) -> bytes:
    return rb"\ufffd" if escape[1] else escape[0]


def _refusal(fault: Fault, route: str) -> web.Response:
    if not isinstance(fault, Refused):
        return _error(502, "the model endpoint failed")
    if fault.overflow and route.startswith("messages") and b"prompt is too long" not in fault.body:
        return _error(400, "prompt is too long")  # each server has its own words, and clients know only these
    return web.Response(status=max(fault.status, 400), body=fault.body, headers=_FINAL)


_FINAL = {"Content-Type": "application/json", "x-should-retry": "false"}


def _error(status: int, message: str) -> web.Response:
    """In a shape that the clients of every wire format can read."""
    error = {"type": "api_error" if status >= 500 else "invalid_request_error", "message": message}
    return web.Response(status=status, body=orjson.dumps({"type": "error", "error": error}), headers=_FINAL)
