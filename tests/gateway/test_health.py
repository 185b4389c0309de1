"""Replicas that hang, and routers that list their models and serve none."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.gateway.rig import ask, rig, user
from tests.support.engine import Reply, ScriptedEngine
from uni_agent.gateway.engines.replicas import HttpEngine


class Failing(ScriptedEngine):
    """While `trouble` is set it is frozen, or only its generation is stuck, or it answers 503 to generation."""

    trouble = None

    async def _models(self, request):
        while self.trouble == "frozen":
            await asyncio.sleep(0.01)
        return await super()._models(request)

    async def _answer(self, *arguments):
        while self.trouble in ("frozen", "stuck"):
            await asyncio.sleep(0.01)
        return web.Response(status=503) if self.trouble else await super()._answer(*arguments)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name, seconds in {"probe_interval": 0.05, "probe_timeout": 0.5, "stall_timeout": 0.5}.items():
        monkeypatch.setattr(HttpEngine, name, seconds)


async def health(r):
    return (await r.http.get(r.gateway.url + "/health")).status


@pytest.mark.parametrize("trouble", ["frozen", "stuck"])
async def test_a_replica_that_hangs_loses_its_sessions_until_it_is_back(trouble):
    async with Failing(lambda _: "Hi.") as a, Failing(lambda _: "Hi.") as b, rig(engine_urls=[a.url, b.url]) as r:
        history = [user("Go."), await r.chat(user("Go.")), user("On.")]
        hung, other = (a, b) if a.records else (b, a)
        hung.trouble = trouble
        await r.chat(*history)
        assert [each["num_turns"] for each in r.finalize()] == [2]
        for _ in range(3):
            r.session()
            await r.chat(user("Go."))
        assert (len(hung.records), len(other.records)) == (1, 4)
        hung.trouble = None
        while len(hung.records) == 1:
            r.session()
            await r.chat(user("Go."))


async def test_a_replica_that_is_only_slow_keeps_its_request():
    async def slow(_prompt):
        await asyncio.sleep(1.5)
        return "Hi."

    async with Failing(slow) as a, Failing(slow) as b, rig(engine_urls=[a.url, b.url]) as r:
        await r.chat(user("Go."))
        assert [each.finish for each in a.records + b.records] == ["stop"]


async def test_a_router_that_lists_its_models_and_serves_none_is_down():
    async with Failing(lambda _: "Hi.") as router, rig(engine_urls=[router.url]) as r:
        router.trouble = "no upstream"
        await r.call("messages", ask("messages"), status=503)
        while await health(r) == 200:  # a check that began before the failure may still pass
            pass
        assert await health(r) == 503
        router.trouble = None
        while await health(r) != 200:
            pass
        assert (await r.chat(user("Go.")))["content"] == "Hi."


async def test_a_stream_reports_how_long_it_took_to_write():
    gate = asyncio.Event()
    async with rig([Reply("word " * 20, gate=gate, gate_at=10)]) as r:
        response = await r.post("messages", ask("messages", stream=True))
        await response.content.readuntil(b"text_delta")
        await asyncio.sleep(0.2)
        gate.set()
        [closing] = [line for line in (await response.text()).splitlines() if '"message_delta"' in line]
    assert json.loads(closing.removeprefix("data: "))["usage"]["writing_seconds"] >= 0.1
