"""Restarts a run's gateways when they die, and gives attempts one fixed address at which to get a session.

POST /sessions  a session on the next live gateway
POST /texts     the text of each of a list of token ids
GET /health     200 while any gateway reaches an engine
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import itertools
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self

import orjson
from aiohttp import web

from uni_agent.errors import BadInput, Fault
from uni_agent.gateway import Admin, SessionOptions, Settings
from uni_agent.gateway.settings import load_format
from uni_agent.service.gateways.sessions import GatewaySessions

log = logging.getLogger("uni_agent")
ANSWER_TIMEOUT = 30
RESTART_PAUSE = 1


@dataclass(frozen=True)
class Running:
    url: str
    ended: Callable[[], Awaitable[object]]  # returns once the gateway is dead


# Starts a gateway, and stops it on exit. Raises BadInput or a Fault if it cannot.
Launcher = Callable[[], contextlib.AbstractAsyncContextManager[Running]]
TokenText = Callable[[int], str]


def check_model(settings: Settings) -> TokenText:
    """Refuse a parser or checkpoint that no gateway could start with. Loads no weights."""
    template = load_format(settings).template
    for warning in template.warnings:
        log.warning("%s", warning)
    return functools.cache(lambda token: template.vocabulary.decode([token]))


class GatewayPool:
    sessions: GatewaySessions

    def __init__(self, settings: Settings, launch: Launcher, count: int, text: TokenText, timeout: float) -> None:
        """It listens on the settings' host. A request for a session waits `timeout` seconds for a live gateway."""
        self._settings = settings
        self._launch = launch
        self._count = count
        self._text = text
        self._timeout = timeout
        self._live: dict[int, Admin] = {}
        self._turn = itertools.count()
        self._supervisors: list[asyncio.Task[None]] = []
        self._server: web.AppRunner | None = None

    async def __aenter__(self) -> Self:
        try:
            started = [asyncio.get_running_loop().create_future() for _ in range(self._count)]
            self._supervisors = [asyncio.create_task(self._keep_alive(*each)) for each in enumerate(started)]
            waiting: set[asyncio.Future[Any]] = {*started, *self._supervisors}
            while not all(each.done() for each in started):
                done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for each in done:
                    each.result()
            await self._listen()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._server:
            await self._server.cleanup()
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    async def healthy(self) -> bool:
        """Whether any gateway reaches an engine. It is also true while all are restarting, which is no outage."""
        probes = [asyncio.create_task(gateway.healthy()) for gateway in self._live.values()]
        try:
            for probe in asyncio.as_completed(probes):
                if await probe:
                    return True
            return not probes
        finally:
            for each in probes:
                each.cancel()

    async def _keep_alive(self, number: int, started: asyncio.Future[None]) -> None:
        while True:
            try:
                async with self._launch() as running:
                    await self._use(number, running, started)
                log.warning(
                    "Gateway %d at %s died. Starting another; its rollouts will be tried again.",
                    number + 1,
                    running.url,
                )
            except (BadInput, Fault) as problem:
                if not started.done():
                    raise
                log.warning("Gateway %d did not start: %s", number + 1, problem)
                await asyncio.sleep(10 * RESTART_PAUSE)
            await asyncio.sleep(RESTART_PAUSE)

    async def _use(self, number: int, running: Running, started: asyncio.Future[None]) -> None:
        async with Admin(running.url, self._settings.admin_key, ANSWER_TIMEOUT) as self._live[number]:
            try:
                if not started.done():
                    started.set_result(None)
                await running.ended()
            finally:
                del self._live[number]

    async def _listen(self) -> None:
        app = web.Application(client_max_size=16 << 20)
        app.add_routes(
            [web.get("/health", self._health), web.post("/sessions", self._create), web.post("/texts", self._texts)]
        )
        self._server = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await self._server.setup()
        host = self._settings.host
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        await web.SockSite(self._server, listener, backlog=4096).start()
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        self.sessions = GatewaySessions(url, self._settings.admin_key, self._timeout + 2 * ANSWER_TIMEOUT)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if await self.healthy() else 503)

    async def _create(self, request: web.Request) -> web.Response:
        options = SessionOptions(**await self._body(request))
        deadline = time.monotonic() + self._timeout
        while True:
            if gateways := list(self._live.values()):
                try:
                    with contextlib.suppress(Fault):
                        grant = await gateways[next(self._turn) % len(gateways)].create(options)
                        return web.Response(body=orjson.dumps(grant))
                except BadInput as problem:
                    raise web.HTTPBadRequest(text=str(problem)) from None
            if time.monotonic() > deadline:
                raise web.HTTPServiceUnavailable(text=f"no gateway has answered for {self._timeout:g} s")
            await asyncio.sleep(0.1)

    async def _texts(self, request: web.Request) -> web.Response:
        return web.Response(body=orjson.dumps({str(token): self._text(token) for token in await self._body(request)}))

    async def _body(self, request: web.Request) -> Any:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {self._settings.admin_key}".encode()):
            raise web.HTTPUnauthorized
        return orjson.loads(await request.read())
