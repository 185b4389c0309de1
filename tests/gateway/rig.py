"""A real gateway on real sockets, in front of scripted engines."""

import asyncio
import contextlib
import functools
from unittest import mock

import aiohttp

from tests.support import qwen
from tests.support.engine import ScriptedEngine
from uni_agent.gateway import Gateway, SessionOptions, Settings
from uni_agent.gateway.settings import load_format

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}, "timeout": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "bash", "description": "Run it.", "parameters": SCHEMA}}]
ROUTES = ("chat/completions", "messages", "responses")
LS = qwen.call_text("qwen3_coder", "bash", command="cd /testbed && ls")


@functools.cache
def template(name):
    return load_format(Settings(str(qwen.checkpoint(name))))


def user(text):
    return {"role": "user", "content": text}


def ask(route, text="Hi.", **more):
    return {"model": "m", "input" if route == "responses" else "messages": [user(text)], **more}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


class Rig:
    def __init__(self, gateway, engine, http):
        self.gateway, self.engine, self.http = gateway, engine, http

    def session(self, **options):
        self.grant = self.gateway.create(SessionOptions(**options))
        return self.grant

    def post(self, route, body=None, **kwargs):
        url, headers = f"{self.grant.base_url}/{route}", {"x-api-key": self.grant.api_key}
        return self.http.post(url, json=body, headers=headers, **kwargs)

    async def call(self, route, body=None, status=200, **kwargs):
        async with self.post(route, body, **kwargs) as response:
            assert response.status == status, await response.text()
            return await (response.json() if response.content_type == "application/json" else response.text())

    async def chat(self, *messages, **more):
        answer = await self.call("chat/completions", {"messages": messages, "tools": TOOLS, **more})
        self.finish = answer["choices"][0]["finish_reason"]
        return answer["choices"][0]["message"]

    def finalize(self):
        return self.gateway.finalize(self.grant.session_id)

    def text(self, ids):
        return self.engine.tokenizer.decode(ids, skip_special_tokens=False)


@contextlib.asynccontextmanager
async def rig(script=(), name="qwen3_coder", given=None, **settings):
    async with ScriptedEngine(script) as engine, aiohttp.ClientSession() as http:
        settings = {"engine_urls": [engine.url]} | settings
        gateway = Gateway(Settings(str(qwen.checkpoint(name)), **settings), given)
        # Qwen's vocabulary takes a second to load, so the tests share each loaded template.
        with mock.patch("uni_agent.gateway.exchange.load_format", return_value=template(name)):
            await gateway.start()
        try:
            made = Rig(gateway, engine, http)
            made.session()
            yield made
        finally:
            await gateway.stop()
