"""The gateway's HTTP server: starting and stopping it, its sessions, and its routes."""

from __future__ import annotations

import asyncio
import dataclasses
import hmac
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any, Self

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.gateway.conversation import ApiError, Json
from uni_agent.gateway.delivery import Delivery, error_response
from uni_agent.gateway.engines import Engine, EngineError, engine_class
from uni_agent.gateway.exchange import Exchange, Model
from uni_agent.gateway.history import read_object, read_request
from uni_agent.gateway.session import Grant, Session, Trajectory
from uni_agent.gateway.settings import SessionOptions, Settings
from uni_agent.gateway.wire import Wire
from uni_agent.gateway.wire.chat import Chat
from uni_agent.gateway.wire.messages import Messages
from uni_agent.gateway.wire.responses import Responses

log = logging.getLogger("uni_agent.gateway")
WIRES: dict[str, type[Wire]] = {"chat/completions": Chat, "messages": Messages, "responses": Responses}
_NO_SESSION = "There is no such session: it was finalized or deleted, or it expired."


class Gateway:
    """`async with Gateway(settings) as gateway`, or `start` and `stop`. It starts and closes its engine."""

    url: str

    def __init__(self, settings: Settings, engine: Engine | None = None) -> None:
        self.settings = settings
        self.engine = engine or engine_class(settings.engine).from_settings(settings)
        self._sessions: dict[str, Session] = {}
        self._runner: web.AppRunner | None = None
        self._expiry_task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> str:
        """Listen, and return the gateway's URL."""
        self._model = await asyncio.to_thread(Model, self.settings, self.engine)
        for warning in self._model.template.warnings:
            log.warning(warning)
        listener = _listen(self.settings.host, self.settings.port)
        try:
            await self.engine.start()
            self._runner = web.AppRunner(self._app(), handler_cancellation=True, access_log=None, shutdown_timeout=2)
            await self._runner.setup()
            await web.SockSite(self._runner, listener, backlog=4096).start()
        except BaseException:
            listener.close()
            await self.stop()
            raise
        host = self.settings.public_host or self.settings.host
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        self._expiry_task = asyncio.create_task(self._expire())
        return self.url

    async def stop(self) -> None:
        if self._expiry_task:
            self._expiry_task.cancel()
        runner, self._runner = self._runner, None
        for session_id in list(self._sessions):
            self.delete(session_id)
        if runner:
            await runner.cleanup()
        await self.engine.close()

    def create(self, options: SessionOptions | None = None) -> Grant:
        try:
            return self._create(dataclasses.asdict(options or SessionOptions()), self.url)
        except ApiError as problem:
            raise BadInput(f"The gateway refused the session's options: {problem}") from problem

    def finalize(self, session_id: str) -> list[Trajectory]:
        if session_id not in self._sessions:
            raise Fault(Kind.MODEL_SERVER, _NO_SESSION)
        trajectories = self._sessions[session_id].trajectories()
        self.delete(session_id)
        return trajectories

    def delete(self, session_id: str) -> None:
        if session := self._sessions.pop(session_id, None):
            session.close()
            self.engine.release(session_id)

    def _create(self, body: Json, root: str) -> Grant:
        session = Session(SessionOptions.read(body))
        self._sessions[session.id] = session
        return Grant(session.id, f"{root}/sessions/{session.id}/v1", session.key)

    async def _expire(self) -> None:
        ttl = self.settings.session_ttl
        while True:
            await asyncio.sleep(min(ttl / 4, 60))
            for session in list(self._sessions.values()):
                if not session.requests and time.monotonic() - session.last_seen > ttl:
                    log.warning("Session %s expired after %g s without a request.", session.id, ttl)
                    self.delete(session.id)

    def _app(self) -> web.Application:
        app = web.Application(client_max_size=self.settings.max_body_bytes, middlewares=[_error_responses])
        app.router.add_get("/health", self._health)
        app.router.add_post("/sessions", self._post_session)
        app.router.add_post("/sessions/{id}/finalize", self._post_finalize)
        app.router.add_put("/sessions/{id}/replica", self._put_replica)
        app.router.add_delete("/sessions/{id}", self._delete_session)
        # Anthropic's clients add /v1 themselves, so a base_url given to them as it is doubles it.
        for root in ("/sessions/{id}/v1", "/sessions/{id}/v1/v1"):
            app.router.add_post(root + "/{wire:chat/completions|messages|responses}", self._generate)
            app.router.add_post(root + "/messages/count_tokens", self._count_tokens)
            app.router.add_get(root + "/models", self._models)
        return app

    async def _health(self, http: web.Request) -> web.Response:
        if await self.engine.healthy():
            return _json({"status": "ok"})
        return _json({"status": "no engine replica is reachable"}, 503)

    async def _post_session(self, http: web.Request) -> web.Response:
        _check_key(http, self.settings.admin_key)
        root = f"http://{http.host}" if http.host.isascii() else self.url  # the name by which the caller reached us
        return _json(self._create(await _body(http), root))

    async def _post_finalize(self, http: web.Request) -> web.Response:
        _check_key(http, self.settings.admin_key)
        return _json({"format_version": 1, "trajectories": self.finalize(self._session(http).id)})

    async def _put_replica(self, http: web.Request) -> web.Response:
        _check_key(http, self.settings.admin_key)
        self._session(http).replica = SessionOptions.read({"replica": (await _body(http)).get("replica")}).replica
        return _json({"moved": True})

    async def _delete_session(self, http: web.Request) -> web.Response:
        _check_key(http, self.settings.admin_key)
        self.delete(self._session(http).id)
        return _json({"deleted": True})

    def _session(self, http: web.Request) -> Session:
        session = self._sessions.get(http.match_info["id"])
        if session is None:
            raise ApiError(_NO_SESSION, 404, "session_not_found")
        return session

    def _authorized_session(self, http: web.Request) -> Session:
        session = self._session(http)
        _check_key(http, session.key)
        session.last_seen = time.monotonic()
        return session

    async def _models(self, http: web.Request) -> web.Response:
        limit = min(filter(None, (self._model.max_len, self._authorized_session(http).options.max_total_tokens)))
        name = self.settings.model_path.rstrip("/").rpartition("/")[2]
        model = {"id": name, "object": "model", "created": 0, "owned_by": "uni-agent", "max_model_len": limit}
        return _json({"object": "list", "data": [model]})

    async def _count_tokens(self, http: web.Request) -> web.Response:
        session = self._authorized_session(http)
        request = Messages(await _body(http), counting=True).request
        exchange = Exchange(self._model, session, request, session.locate(request))
        return _json({"input_tokens": await exchange.prepare()})

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        self._authorized_session(http)
        data = await _body_bytes(http)
        session = self._session(http)  # it may have ended while the body came in
        wire, position = read_request(session, WIRES[http.match_info["wire"]], data)
        del data  # a request can wait long for the engine
        delivery = Delivery(http, wire)
        task = asyncio.current_task()
        assert task
        session.requests.add(task)
        try:
            exchange = Exchange(self._model, session, wire.request, position)
            with exchange.continuing():
                wire.prompt_tokens = await exchange.prepare()
                if wire.request.stream:
                    return await delivery.streamed(exchange, self.settings.keep_alive)
                return await delivery.whole(exchange)
        except asyncio.CancelledError:
            if not session.closed:
                raise
            task.uncancel()
            problem = (
                ApiError(_NO_SESSION, 404, "session_not_found")
                if self._runner
                else ApiError("The gateway is shutting down.", 503)
            )
        except ApiError as error:
            problem = error
        except EngineError as error:
            log.warning("Session %s: %s", session.id, error)
            problem = ApiError(str(error), error.status, "engine_error")
        except Exception as error:
            if http.transport and not http.transport.is_closing():  # a client that disconnects is not an error
                log.exception("Session %s: a request failed.", session.id)
            problem = ApiError(f"The gateway failed: {type(error).__name__}. See its log.", 500)
        finally:
            session.requests.discard(task)
            session.last_seen = time.monotonic()
        return await delivery.send_error(problem)


@web.middleware
async def _error_responses(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        problem = error
    except web.HTTPException as error:
        problem = ApiError(f"{error.reason}. A session serves POST <base_url>/{', /'.join(WIRES)}.", error.status)
    return error_response(Messages if "/messages" in request.path else Chat, problem)


def _check_key(http: web.Request, key: str) -> None:
    scheme, _, token = http.headers.get("Authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(each.encode(errors="replace"), key.encode(errors="replace")) for each in offered):
        raise ApiError("This route needs another key, in Authorization: Bearer or x-api-key.", 401, "invalid_api_key")


async def _body(http: web.Request) -> Json:
    return read_object(await _body_bytes(http))


async def _body_bytes(http: web.Request) -> bytes:
    too_large = ApiError(f"The body is larger than {http.client_max_size} bytes.", 413, "request_too_large")
    if (http.content_length or 0) > http.client_max_size:
        raise too_large
    chunks, size = [], 0
    try:
        async for chunk in http.content.iter_any():
            chunks.append(chunk)
            size += len(chunk)
            if size > http.client_max_size:
                raise too_large
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise ApiError(f"The body cannot be read as JSON: {error}.") from error
    return b"".join(chunks)


def _json(value: Any, status: int = 200) -> web.Response:
    body = orjson.dumps(value, default=lambda tensor: tensor.tolist(), option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=body, status=status, content_type="application/json")


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise BadInput(f"The gateway cannot listen on {host}:{port}: {error}. Change --host or --port.") from error
