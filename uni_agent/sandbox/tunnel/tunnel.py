"""Keeps the helper running in a sandbox, on one port, for as long as the tunnel is open."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Coroutine
from importlib import resources
from typing import Any, Self, TypeVar

from aiohttp import web

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.model import ModelLink
from uni_agent.model.relay import Relay
from uni_agent.sandbox import kits
from uni_agent.sandbox.channel import Channel
from uni_agent.sandbox.packages import python_kit
from uni_agent.sandbox.quoting import quote
from uni_agent.sandbox.sandbox import SPAWN_TIMEOUT, Sandbox
from uni_agent.sandbox.tunnel.mux import Mux
from uni_agent.timeouts import Timeout

T = TypeVar("T")

FIND_PYTHON = """
cd /; for python in /usr/bin/python3 $(type -ap python3 python) /opt/*conda*/bin/python3; do
  "$python" -I -S -c 'import sys, queue, socket; sys.exit(sys.version_info < (3, 6))' && echo "$python" && break
done 2>/dev/null
"""
# A malformed request gets its 400. It is no reason for a traceback on the user's terminal.
QUIET = logging.Logger(__name__, logging.CRITICAL)


class Tunnel:
    """`async with Tunnel(sandbox, link) as tunnel`: in the sandbox, `tunnel.url` and `tunnel.key` then work as an
    API's base URL and key."""

    def __init__(self, sandbox: Sandbox, link: ModelLink, python: str | None = None) -> None:
        self.sandbox = sandbox
        self.port = 0
        self._python = python
        self._relay = Relay(link)
        self._server = web.Server(self._relay.handle, handler_cancellation=True, access_log=None, logger=QUIET)
        self._channel: Channel | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def key(self) -> str:
        """Good for this tunnel only. The endpoint's own key is added outside the sandbox."""
        return self._relay.key

    @property
    def fault(self) -> Fault | None:
        """Why the latest request for a reply failed, if it did."""
        return self._relay.fault

    @staticmethod
    async def find_python(sandbox: Sandbox) -> str:
        """A Python that can run the helper: the image's, or else one that we bring."""
        found = await sandbox.exec(FIND_PYTHON, user="", timeout=SPAWN_TIMEOUT, tidy=True)
        if found.ok and found.text.strip():
            return found.text.splitlines()[-1]
        return await kits.install(sandbox, python_kit(await kits.platform_of(sandbox))) + "/bin/python3"

    async def __aenter__(self) -> Self:
        try:
            self._python = self._python or await self.find_python(self.sandbox)
            if not (mux := await self._start_helper()):
                await self.sandbox.check()
                raise Fault(Kind.SETUP_FAILED, f"the tunnel's helper does not start on {self._python}")
        except BaseException:
            await self._close_channel()
            raise
        self._keeper = asyncio.create_task(self._keep_open(mux))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._keeper.cancel()
        await asyncio.gather(self._keeper, return_exceptions=True)
        await self._close_channel()

    async def guard(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work`. If the endpoint or the tunnel fails for good meanwhile, cancel it and raise why."""
        task = asyncio.ensure_future(work)
        ends: list[asyncio.Future[Any]] = [task, self._keeper, self._relay.given_up]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if self._relay.given_up.done():
                raise self._relay.given_up.result()
            if not task.done():
                self._keeper.result()
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _keep_open(self, mux: Mux) -> None:
        while True:
            await mux.run()
            mux = await self._reopen()

    async def _reopen(self) -> Mux:
        for pause in (0.01, 0.1, 0.5, 2, 5):
            await self._close_channel()
            await asyncio.sleep(pause)
            if mux := await self._start_helper():
                return mux
            self._python = await self.find_python(self.sandbox)
        await self.sandbox.check()
        raise Wrecked("sandbox_wrecked", f"the tunnel was killed, and cannot be opened again on port {self.port}")

    async def _start_helper(self) -> Mux | None:
        """Its text is not in its arguments, where a `pkill -f` meant for something else might match it."""
        assert self._python
        self._channel = await self.sandbox.open_channel("")
        run = "'import os; exec(os.environ[\"UA\"])'"
        await self._channel.send(
            f"cd /; UA={quote(_helper_text())} exec {quote(self._python)} -I -S -c {run} {self.port}; exit"
        )
        mux = Mux(self._channel.stream, self._server)
        try:
            async with Timeout(SPAWN_TIMEOUT):
                port = await mux.ready()
        except TimeoutError:
            return None
        self.port = self.port or port or 0
        return mux if port else None

    async def _close_channel(self) -> None:
        if channel := self._channel:
            self._channel = None
            await self.sandbox.close_channel(channel)


@functools.cache
def _helper_text() -> str:
    return resources.files(__package__).joinpath("helper.py").read_text()
