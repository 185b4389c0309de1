"""The scripted model's HTTP server."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Self

import orjson
from aiohttp import web

from uni_agent.scripted import anthropic, chat, responses
from uni_agent.scripted.script import Request, Turn

Policy = Callable[[Request], Turn | Awaitable[Turn]]

# Each has ROUTE, read, answer and error.
WIRES: list[ModuleType] = [chat, anthropic, responses]


class ScriptedModel:
    """Serves `policy`, a Script or any function, on a thread of its own: `with ScriptedModel(policy) as model`."""

    def __init__(self, policy: Policy, *, host: str = "127.0.0.1", port: int = 0) -> None:
        self.policy = policy
        self.host = host
        self.port = port

    @property
    def base_url(self) -> str:
        return f"http://{self.host}:{self.port}/v1"

    def __enter__(self) -> Self:
        ready: concurrent.futures.Future[Callable[[], object]] = concurrent.futures.Future()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(ready),), daemon=True)
        self._thread.start()
        self._stop = ready.result()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop()
        self._thread.join()

    async def _serve(self, ready: concurrent.futures.Future[Callable[[], object]]) -> None:
        app = web.Application(client_max_size=256 << 20)
        for wire in WIRES:
            app.router.add_post(f"/{{prefix:(?:.*/)?}}{wire.ROUTE}", functools.partial(self._handle, wire))
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        try:
            await web.TCPSite(runner, self.host, self.port, backlog=4096).start()
            self.port, stopped = runner.addresses[0][1], asyncio.Event()
            ready.set_result(functools.partial(asyncio.get_running_loop().call_soon_threadsafe, stopped.set))
            await stopped.wait()
        except (OSError, OverflowError) as error:
            ready.set_exception(error)
        finally:
            await runner.cleanup()

    async def _handle(self, wire: ModuleType, http: web.Request) -> web.StreamResponse:
        data = await http.read()
        try:
            request: Request = wire.read(orjson.loads(data), http.headers)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return web.json_response(wire.error(400, f"malformed request: {error!r}"), status=400)
        turn = self.policy(request)
        turn = await turn if inspect.isawaitable(turn) else turn
        if turn.delay:
            await asyncio.sleep(turn.delay)
        if turn.hang_up and http.transport:
            http.transport.abort()
        if turn.status != 200:
            headers = {"Retry-After": turn.retry_after} if turn.retry_after else {}
            body = wire.error(turn.status, turn.content or "scripted error")
            return web.json_response(body, status=turn.status, headers=headers)
        response: web.StreamResponse = wire.answer(request, turn, len(data) // 4)
        return response
