"""A vendor's API whose every byte a test chooses, and ReAct episodes against it in a real sandbox."""

import asyncio
import contextlib
import inspect
import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.support.parts import program
from uni_agent.agents import load_agent
from uni_agent.errors import Fault
from uni_agent.model import ModelPool, transport
from uni_agent.model.supervisor import Supervisor
from uni_agent.results.record import Record
from uni_agent.results.recorder import Recorder
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.schema import parse
from uni_agent.service.episode import run_episode

KEY = "the-real-key-0123"
USAGE = {"prompt_tokens": 500, "completion_tokens": 7}


def call(command="touch done", name="shell", **more):
    arguments = command if name != "shell" else json.dumps({"command": command})
    return {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}, **more}


def completion(finish="stop", *, usage=USAGE, choice=None, **message):
    message = {"role": "assistant", "content": None, **message}
    return {"choices": [{"index": 0, "finish_reason": finish, "message": message, **(choice or {})}], "usage": usage}


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def error(status, message, **more):
    return status, {"error": {"message": message, **more}}


WORK = completion("tool_calls", tool_calls=[call()])
DONE = completion(content="Done.")


class Vendor:
    """Each request takes the next of `replies`, and the last one repeats. A reply is a body, a status and a body, a
    list of stream events (where a number is a pause and bytes go as they are), or a function of the request's body."""

    def __init__(self):
        self.replies, self.requests, self.bodies = [], [], []
        self.pages = {}  # by path, the JSON of the server's other routes, or a function of the request's body
        self.headers = {}
        self.pool = ModelPool(outage_timeout=30)

    def serves(self, context, owner="other"):
        self.pages["/v1/models"] = {"data": [{"id": "served", "max_model_len": context, "owned_by": owner}]}

    async def handle(self, request):
        body = await request.json() if request.method == "POST" else None
        if not request.path.endswith(("/completions", "/messages", "/responses")):
            page = self.pages.get(request.path)
            return web.json_response(page(body) if callable(page) else page, status=200 if page else 404)
        self.requests.append(request)
        self.bodies.append(body)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        reply = reply(body) if callable(reply) else reply
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, list):
            return await self._stream(request, reply)
        status, content = reply if isinstance(reply, tuple) else (200, reply)
        text = content if isinstance(content, str) else json.dumps(content)
        return web.Response(status=status, text=text, content_type="application/json", headers=self.headers)

    async def _stream(self, request, events):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            if isinstance(event, int | float):
                await asyncio.sleep(event)
            else:
                data = event if isinstance(event, str) else json.dumps(event, default=repr)
                await response.write(event if isinstance(event, bytes) else f"data: {data}\n\n".encode())
        return response


@contextlib.asynccontextmanager
async def serving():
    vendor = Vendor()
    runner = web.ServerRunner(web.Server(vendor.handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    vendor.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield vendor
    finally:
        await vendor.pool.close()
        await runner.cleanup()


@pytest.fixture
async def vendor(monkeypatch):
    monkeypatch.setattr(transport, "backoff", lambda failures: 0.001)
    async with serving() as vendor:
        yield vendor


@dataclass
class Played:
    ending: object  # a Stop, or the kind of a Fault
    files: list  # that the agent made
    record: Record
    result: object
    said: str = ""  # the Fault's message


@pytest.fixture
def play(vendor, tmp_path):
    program("bwrap")

    async def run(*replies, name="react", model=None, run_timeout=300, supervisor=None, messages=None, **settings):
        vendor.replies = list(replies)
        model = {"base_url": vendor.url, "api_key": KEY, "model_name": "m", "max_retries": 2, **(model or {})}
        kind = load_agent(name)
        agent = kind(parse(kind.Config, {"name": name, "model": model, **settings}))
        messages = messages or [{"role": "user", "content": "Do the task."}]
        config = SimpleNamespace(agent=agent.config, messages=messages, raw_prompt=messages, run_timeout=run_timeout)
        played = Played(None, [], Record("a", "a", 0, "a"), None)
        parts = {
            "endpoint": agent.config.model.endpoint(),
            "pool": vendor.pool,
            "supervisor": supervisor or Supervisor(),
        }
        async with Sandbox(SandboxSpec()) as sandbox:
            sandbox.workdir = "/testbed"
            with contextlib.closing(Recorder(tmp_path / "log", played.record)) as recorder:
                try:
                    played.result = await run_episode(config, agent, None, sandbox, recorder=recorder, **parts)
                    played.ending = played.result.stop
                except Fault as fault:
                    played.ending, played.said = fault.kind, fault.message
            played.files = (await sandbox.exec("ls")).text.split()
        return played

    return run
