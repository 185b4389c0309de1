"""The check of the tunnel, against an endpoint on this machine's loopback."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from uni_agent.model import Endpoint, ModelConfig, ModelLink, ModelPool
from uni_agent.sandbox.conformance.base import PATIENCE, expect, in_a_sandbox
from uni_agent.sandbox.sandbox import Sandbox
from uni_agent.sandbox.tunnel import Tunnel

KEY = "the-real-key"
# `ask ROUTE` is an HTTP client in bash.
CLIENT = r"""ask() (
  exec 3<>/dev/tcp/127.0.0.1/$PORT; body='{"stream": true}'
  printf 'POST %s HTTP/1.0\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s' $1 $KEY ${#body} "$body" >&3
  cat <&3
)
"""


@contextlib.asynccontextmanager
async def _endpoint(seen: list[tuple[str, str]], go_on: asyncio.Event) -> AsyncIterator[ModelLink]:
    async def reply(request: web.BaseRequest) -> web.StreamResponse:
        if request.method == "GET":
            return web.Response(status=404)
        seen.append((request.path, request.headers.get("Authorization", "")))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"delta": {"content": "first"}}]}\n\n')
        await go_on.wait()
        await response.write(b'data: {"choices": [{"delta": {"content": "last"}, "finish_reason": "stop"}]}\n\n')
        return response

    server, pool = web.ServerRunner(web.Server(reply), access_log=None), ModelPool()
    await server.setup()
    try:
        await web.TCPSite(server, "127.0.0.1", 0).start()
        yield ModelLink(pool, Endpoint(f"http://127.0.0.1:{server.addresses[0][1]}/v1", KEY), ModelConfig())
    finally:
        go_on.set()
        await pool.close()
        await server.cleanup()


@in_a_sandbox
async def tunnel(sandbox: Sandbox) -> None:
    """Three replies stream at once: none ends until the start of each has arrived inside."""
    seen: list[tuple[str, str]] = []
    go_on = asyncio.Event()
    async with _endpoint(seen, go_on) as link, Tunnel(sandbox, link) as way, asyncio.timeout(PATIENCE):
        env, output = {"PORT": str(way.port), "KEY": way.key}, b""
        script = CLIENT + "for n in 1 2 3; do ask /v1/chat/completions & done; wait"
        async with sandbox.start_process(script, env=env) as process:
            while data := await process.read():
                output += data
                if output.count(b"first") == 3:
                    go_on.set()
        expect("replies that came to their end", output.count(b"last"), 3)
        expect("another route", (await sandbox.exec(CLIENT + "ask /v1/files", env=env)).text.split()[1:2], ["404"])
        expect("what the endpoint saw", seen, [("/v1/chat/completions", f"Bearer {KEY}")] * 3)
        found = await sandbox.exec(f"grep -lsa {KEY} /proc/[0-9]*/environ")
        expect("processes that hold the real key", found.text, "")
