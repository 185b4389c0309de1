import asyncio
import json

import pytest
from aiohttp import web

from tests.support.parts import program
from uni_agent.model import Endpoint, ModelConfig, ModelLink, ModelPool
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.sandbox.tunnel import Tunnel

KEY = "the-real-key-0123"
# A good reply on the chat wire and on Anthropic's, and a token of a streamed one.
WHOLE = {"choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}], "stop_reason": "end_turn"}
WHOLE["content"] = [{"type": "text", "text": "Hi."}]
TOKEN = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'


class Upstream:
    """An endpoint on the host's loopback. Its reply holds the request's body, unless a test sets `answer`."""

    def __init__(self):
        self.requests = []
        self.pool = ModelPool(outage_timeout=1)

    async def answer(self, request):
        return web.json_response({**WHOLE, "request": json.loads(await request.read())})

    async def handle(self, request):
        if request.method == "GET":
            return web.Response(status=404)
        self.requests.append(request)
        return await self.answer(request)

    def link(self, **config):
        return ModelLink(self.pool, Endpoint(self.url, KEY, "the-model"), ModelConfig(**config))


@pytest.fixture
async def upstream():
    upstream = Upstream()
    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", upstream.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    upstream.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    yield upstream
    await upstream.pool.close()
    await runner.cleanup()


@pytest.fixture
async def sandbox():
    program("bwrap"), program("curl")
    async with Sandbox(SandboxSpec()) as sandbox:
        yield sandbox


@pytest.fixture
async def tunnel(sandbox, upstream):
    async with Tunnel(sandbox, upstream.link(max_retries=0)) as tunnel:
        yield tunnel


def curl(tunnel, route="chat/completions", flags="-d '{}'"):
    return f"curl -sSN --path-as-is -H 'Authorization: Bearer {tunnel.key}' {flags} {tunnel.url}/{route}"


async def event_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, 60)
