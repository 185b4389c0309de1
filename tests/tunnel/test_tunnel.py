import ast
import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.clis import KITS, kit_folder
from tests.support.parts import cached, fetch, program
from tests.tunnel.conftest import KEY, TOKEN, WHOLE, curl, event_stream, soon
from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.sandbox.tunnel import Tunnel, helper

STATUS = "-o /dev/null -w '%{http_code}' -d '{}'"
STREAM = """-d '{"stream": true}'"""


async def test_the_key_is_added_outside_and_the_runs_settings_hold(sandbox, upstream):
    link = upstream.link(temperature=0.5, top_k=7, max_tokens_per_turn=9, extra_body={"seed": 1})
    async with Tunnel(sandbox, link) as tunnel:
        body = r"""{"model": "dearer", "temperature": 2, "max_tokens": 100, "text": "half \ud83d \\ud83d"}"""
        done = await sandbox.exec(
            curl(tunnel, "messages?beta=true", f"-H 'Cookie: a' -H 'anthropic-beta: b' -d '{body}'")
        )
        inside = await sandbox.exec("cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline")
    settings = {"model": "the-model", "temperature": 0.5, "top_k": 7, "max_tokens": 9, "seed": 1}
    assert json.loads(done.output)["request"] == {**settings, "text": "half \ufffd \\ud83d"}
    [request] = upstream.requests
    assert (request.path_qs, request.headers["x-api-key"], request.headers["anthropic-beta"]) == (
        "/v1/messages",
        KEY,
        "b",
    )
    assert "Cookie" not in request.headers
    assert KEY not in inside.text


async def test_only_model_routes_are_reached(sandbox, upstream, tunnel):
    for route in ("models", "../finalize", "messages/../../finalize", "messages/batches", "chat/completions/"):
        assert (await sandbox.exec(curl(tunnel, route, STATUS))).text == "404"
    assert (await sandbox.exec(curl(tunnel, flags=STATUS + " -X DELETE"))).text == "404"
    assert (await sandbox.exec(curl(tunnel, flags=STATUS + " -d 'x'"))).text == "400"
    assert (await sandbox.exec(f"curl -s {STATUS} {tunnel.url}/messages")).text == "401"
    assert not (await sandbox.exec(f"curl -s {upstream.url}/messages")).ok
    assert upstream.requests == []


async def test_replies_stream_side_by_side_and_a_client_that_leaves_ends_its_request(sandbox, upstream, tunnel):
    left = asyncio.Queue()

    async def answer(request):
        await (await event_stream(request)).write(TOKEN)
        try:
            await asyncio.Event().wait()
        finally:
            left.put_nowait(request)

    upstream.answer = answer
    async with sandbox.start_process(f"for i in 1 2 3 4; do {curl(tunnel, flags=STREAM)} & done; wait") as process:
        seen = b""
        while seen != TOKEN * 4:
            seen += await soon(process.read())
    for _ in range(4):
        await soon(left.get())
    assert tunnel.fault is None


async def test_a_large_body_passes_while_another_client_has_stopped_reading(sandbox, upstream, tunnel):
    echo, sent, started = upstream.answer, [], asyncio.Event()

    async def flood(request):
        response = await event_stream(request)
        started.set()
        for _ in range(500):
            await response.write(TOKEN.replace(b"Hi", b"x" * (1 << 20)))
            sent.append(1)
        return response

    upstream.answer = flood
    async with sandbox.start_process(f"{curl(tunnel, flags=STREAM)} | sleep 600"):
        await soon(started.wait())
        upstream.answer = echo
        body = {"model": "the-model", "text": "é" * 3_000_000}
        done = await sandbox.exec(curl(tunnel, flags="--data-binary @-"), stdin=json.dumps(body).encode(), timeout=60)
        assert json.loads(done.output)["request"] == body
        assert len(sent) < 100


async def test_it_reopens_on_its_port_when_killed(sandbox, tunnel):
    for _ in range(2):
        await sandbox.exec("kill -9 -1")
        done = await sandbox.exec(f"until {curl(tunnel)} 2>/dev/null; do sleep 0.02; done", timeout=60)
        assert json.loads(done.output)["request"] == {"model": "the-model"}


async def test_an_endpoint_that_outlasts_the_retries_ends_the_guarded_work(sandbox, upstream):
    async def answer(request):
        return web.Response(status=429, headers={"Retry-After": "0"})

    upstream.answer = answer
    async with Tunnel(sandbox, upstream.link(max_retries=2)) as tunnel:
        with pytest.raises(Fault) as raised:
            await soon(tunnel.guard(sandbox.exec(f"while :; do {curl(tunnel)}; done")))
    assert raised.value.kind is Kind.RATE_LIMITED
    assert len(upstream.requests) == 3


async def test_a_refusal_reaches_the_client_without_the_key_and_a_success_clears_it(sandbox, upstream, tunnel):
    echo = upstream.answer

    async def answer(request):
        return web.Response(status=403, text=f"bad key {KEY}")

    upstream.answer = answer
    assert (await sandbox.exec(curl(tunnel, "messages/count_tokens"))).text == "bad key [key]"
    assert tunnel.fault is None
    await sandbox.exec(curl(tunnel))
    assert tunnel.fault.kind is Kind.MODEL_AUTH
    upstream.answer = echo
    await sandbox.exec(curl(tunnel))
    assert tunnel.fault is None


async def test_a_reply_that_breaks_off_is_not_sent_again_and_does_not_look_whole(sandbox, upstream):
    seen = asyncio.Event()

    async def answer(request):
        response = await event_stream(request)
        await response.write(TOKEN)
        await seen.wait()
        request.transport.abort()
        return response

    upstream.answer = answer
    async with Tunnel(sandbox, upstream.link()) as tunnel, sandbox.start_process(curl(tunnel, flags=STREAM)) as process:
        assert await soon(process.read()) == TOKEN
        seen.set()
        await soon(process.drain(lambda _: None))
    assert process.status != 0
    assert (tunnel.fault.kind, len(upstream.requests)) == (Kind.MODEL_CONNECTION, 1)


@pytest.mark.parametrize(
    "failure", [{"choices": [{"message": {}, "finish_reason": "abort"}]}, {"error": {"message": "no engine"}}]
)
async def test_a_failure_behind_a_200_is_asked_again_outside(sandbox, upstream, failure):
    replies = [failure, {**WHOLE, "error": None}]

    async def answer(_):
        return web.json_response(replies.pop(0))

    upstream.answer = answer
    async with Tunnel(sandbox, upstream.link(max_retries=1)) as tunnel:
        assert '"stop"' in (await sandbox.exec(curl(tunnel))).text
        assert (replies, tunnel.fault) == ([], None)


async def test_a_dead_sandbox_ends_the_guarded_work(sandbox, tunnel):
    await sandbox.provider.stop()
    with pytest.raises(Fault) as raised:
        await soon(tunnel.guard(asyncio.sleep(600)))
    assert raised.value.kind is Kind.SANDBOX_DIED


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False], ids=["mounted", "uploaded"])
async def test_an_image_with_no_python_is_brought_one(upstream, monkeypatch, shared):
    kit_folder("python")
    monkeypatch.setenv("XDG_CACHE_HOME", str(KITS.parents[1]))
    async with Sandbox(SandboxSpec(kits=KITS if shared else None)) as sandbox:
        await sandbox.exec("rm -f /usr/bin/python* /usr/local/bin/python*")
        assert (await Tunnel.find_python(sandbox)).startswith("/.uni-agent/kits/python-")
        async with Tunnel(sandbox, upstream.link()) as tunnel:
            assert json.loads((await sandbox.exec(curl(tunnel))).output)["request"] == {"model": "the-model"}


def test_the_helper_has_the_syntax_of_python_3_6():
    assert ast.parse(Path(helper.__file__).read_text(), feature_version=(3, 6)).body


@pytest.mark.slow
async def test_the_helper_runs_on_python_3_6(upstream):
    prefix = old_python()
    async with Sandbox(SandboxSpec(kits=prefix)) as sandbox:
        python = "/.uni-agent/kits/bin/python"
        assert (await sandbox.exec(f"{python} -V")).text.startswith("Python 3.6")
        async with Tunnel(sandbox, upstream.link(), python) as tunnel:
            assert json.loads((await sandbox.exec(curl(tunnel))).output)["request"] == {"model": "the-model"}


def old_python():
    def build(folder):
        fetch(program("micromamba"), "create", "-qy", "-c", "conda-forge", "-p", folder / "env", "python=3.6")

    return cached("python-3.6", build) / "env"
