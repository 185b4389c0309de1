"""The HTTP routes of `uni-agent serve`. Every request is untrusted, and all but GET /health need the key."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import math
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from aiohttp import web

from uni_agent.errors import BadInput, choices
from uni_agent.serve.options import ServeOptions
from uni_agent.serve.rollouts import Full, Rollouts, Submitted
from uni_agent.service.service import Service

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
BODY_KEYS = ("row", "id", "sampling")
LONGEST_WAIT = 3600


class Routes:
    def __init__(self, service: Service, options: ServeOptions, admin_key: str) -> None:
        self._service = service
        self._options = options
        self._authorization = f"Bearer {admin_key}".encode(errors="replace")
        self._rollouts = Rollouts(service, options)
        self._pause: tuple[asyncio.Task[None], asyncio.Future[None]] | None = None  # its holder, and its start

    def app(self) -> web.Application:
        app = web.Application(client_max_size=self._options.max_body_mb * 10**6, middlewares=[self._guard])
        app.add_routes(
            [
                web.get("/health", self._health),
                web.post("/rollouts", self._post_rollout),
                web.get("/rollouts/{id}", self._get_rollout),
                web.delete("/rollouts/{id}", self._delete_rollout),
                web.post("/pause", self._post_pause),
                web.post("/resume", self._post_resume),
                web.get("/metrics", self._service.metrics().respond),
            ]
        )
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path != "/health" and not hmac.compare_digest(offered, self._authorization):
            return _error(401, "send the server's UNI_AGENT_ADMIN_KEY as `Authorization: Bearer KEY`.")
        try:
            return await handler(request)
        except BadInput as problem:
            return _error(400, str(problem))
        except Full as full:
            return _error(429, str(full), {"Retry-After": "5"})
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"the request is larger than --max-body-mb, {self._options.max_body_mb} MB.")
        except web.HTTPException as error:
            return _error(error.status, error.text or error.reason)

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _post_rollout(self, request: web.Request) -> web.Response:
        data = await request.read()
        body = _parse_body(data)
        rollout_id = body.get("id") or os.urandom(12).hex()
        if not self._rollouts.get(rollout_id):
            item = self._service.item(body["row"], body.get("sampling"))
            await self._service.check_provider(item.config.sandbox)
            if not self._rollouts.get(rollout_id):  # the same id may have come again meanwhile
                self._rollouts.start(rollout_id, item, len(data))
        return web.json_response({"id": rollout_id})

    async def _get_rollout(self, request: web.Request) -> web.Response:
        if wait := _seconds(request.query.get("wait", "0")):
            await asyncio.wait([self._find(request).task], timeout=min(wait, LONGEST_WAIT))
        if (result := self._find(request).result) is None:
            return web.json_response({"status": "running"})
        self._rollouts.mark_read(request.match_info["id"])
        return web.Response(body=result, content_type="application/json")

    async def _delete_rollout(self, request: web.Request) -> web.Response:
        self._find(request)
        await self._rollouts.delete(request.match_info["id"])
        return web.json_response({"deleted": True})

    def _find(self, request: web.Request) -> Submitted:
        if not (submitted := self._rollouts.get(request.match_info["id"])):
            raise web.HTTPNotFound(
                text="no rollout has this id. It was never sent, was deleted, or was read and dropped."
            )
        return submitted

    async def _post_pause(self, _: web.Request) -> web.Response:
        """The pause outlasts the request, and a second one joins it."""
        if not self._pause or self._pause[0].done():
            entered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._pause = asyncio.create_task(self._hold_pause(entered)), entered
        holder, entered = self._pause
        await asyncio.wait(self._pause, return_when=asyncio.FIRST_COMPLETED)
        if holder.cancelled():
            raise web.HTTPConflict(text="POST /resume came before the requests in flight had ended.")
        if not entered.done():
            holder.result()
        return web.json_response({"paused": True})

    async def _hold_pause(self, entered: asyncio.Future[None]) -> None:
        async with self._service.paused():
            entered.set_result(None)
            await asyncio.Event().wait()

    async def _post_resume(self, _: web.Request) -> web.Response:
        if pause := self._pause:
            self._pause = None
            pause[0].cancel()
            await asyncio.wait([pause[0]])
        return web.json_response({"paused": False})


def _parse_body(data: bytes) -> dict[str, Any]:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise BadInput(f"the body is not valid JSON: {error}.") from None
    if not isinstance(body, dict) or "row" not in body:
        raise BadInput('row: is missing. The body must be a JSON object such as {"row": {...}}.')
    for key in body.keys() - set(BODY_KEYS):
        raise BadInput(f"unknown key '{key[:100]}'. {choices(key[:100], BODY_KEYS)}")
    if (given := body.get("id")) is not None and not (
        isinstance(given, str) and re.fullmatch(r"\w[\w.:@-]{0,199}", given)
    ):
        raise BadInput("id: must be text of up to 200 letters, digits and `_.:@-` that starts with a letter or digit.")
    return body


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise BadInput("wait: must be a number of seconds, such as ?wait=30.")


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)
