import asyncio
import copy
import io
import json
import os
import pickle
import random
import subprocess
import sys

import pytest

from tests.gateway.rig import LS, ROUTES, SCHEMA, TOOLS, ask, rig, until, user
from tests.support import qwen
from tests.support.engine import assert_exact, read_records
from tests.support.parts import ROOT, UNI_AGENT
from uni_agent.errors import BadInput, Fault
from uni_agent.gateway import Admin, SessionOptions, Settings, validate


def write_checkpoint(folder, source):
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))


async def test_a_key_opens_only_its_own_routes():
    async with rig() as r:
        mine, other, admin = r.grant, r.session(), r.gateway.settings.admin_key
        home = f"/sessions/{mine.session_id}"
        refused = [("POST", "/sessions", mine.api_key), ("POST", f"{home}/finalize", mine.api_key)]
        refused += [("DELETE", home, mine.api_key), ("POST", "/sessions", ""), ("POST", "/sessions", "é")]
        refused += [("POST", f"{home}/v1/{w}", key) for w in ROUTES for key in (other.api_key, admin, "")]
        for method, path, key in refused:
            response = await r.http.request(method, r.gateway.url + path, headers={"Authorization": f"Bearer {key}"})
            assert (response.status, response.headers["x-should-retry"]) == (401, "false")
        await r.call("reward", {"reward": 1}, status=404)
        assert r.gateway.url.startswith("http://127.0.0.1:")
        assert admin not in repr(r.gateway.settings)
        assert pickle.loads(pickle.dumps(r.gateway.settings)) == r.gateway.settings


async def test_bodies_have_limits_and_images_are_refused():
    async with rig(lambda prompt: "Hi.", max_body_bytes=10_000, max_model_len=100) as r:
        for route, kind in zip(ROUTES, ("image_url", "image", "input_image"), strict=True):
            await r.call(route, ask(route, "x" * 10_000), status=413)
            assert "no images" in str(await r.call(route, ask(route, [{"type": kind}]), status=400))
            assert "64 levels" in str(await r.call(route, ask(route, x=json.loads("[" * 64 + "]" * 64)), status=400))
            for data in (b"[" * 9000, b"\xff", b"[]", b'{"a": NaN}', b""):
                await r.call(route, data=io.BytesIO(data), status=400)
            await r.call(route, ask(route, "word " * 1500), status=400)
            await r.call(route, ask(route, "cut \ud83d 🌍"))
        assert "cut \ufffd 🌍" in r.text(r.engine.records[0].prompt)


async def test_an_image_in_a_tools_result_becomes_a_note():
    result = {"type": "tool_result", "content": [{"type": "image"}]}
    bodies = [
        {"messages": [user("Go."), {"role": "tool", "content": [{"type": "image_url"}]}]},
        {"messages": [user("Go."), user([result, {"type": "document"}])]},
        {"input": [user("Go."), {"type": "function_call_output", "output": [{"type": "input_image"}]}]},
    ]
    async with rig(lambda prompt: "Hi.") as r:
        for route, body in zip(ROUTES, bodies, strict=True):
            await r.call(route, body)
            assert "[An image was left out" in r.text(r.engine.records[-1].prompt)
    assert "[An attachment was left out" in r.text(r.engine.records[1].prompt)


async def test_an_abandoned_session_expires(caplog):
    async with rig(session_ttl=0.02) as r, Admin(r.gateway.url, r.gateway.settings.admin_key) as admin:
        await until(lambda: "expired" in caplog.text)
        await r.call("messages", ask("messages"), status=404)
        await admin.delete(r.grant.session_id)
        with pytest.raises(Fault) as caught:
            await admin.finalize(r.grant.session_id)
        assert caught.value.policy.retry
        with pytest.raises(BadInput, match="Did you mean 'temperature'"):
            await admin.create(SessionOptions({"temprature": 1}))


LOOP = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (LOOP, None),
        (LOOP.replace("<|im_end|>", "."), "no control token ends"),
        (LOOP.replace("{{ m.role }}", "{{ loop.index }}"), "depends on the earlier conversation"),
        ("{{ messages | length }}" + LOOP, "rewrites the start"),
        ("{% for", "cannot be extended safely"),
    ],
)
def test_a_template_is_proven_at_start_up(tmp_path, source, reason):
    write_checkpoint(tmp_path, source)
    if reason:
        with pytest.raises(BadInput, match=reason):
            validate(Settings(str(tmp_path)), engine=False)
    else:
        assert "ignores tools" in validate(Settings(str(tmp_path)), engine=False)[0]


@pytest.mark.parametrize("url", ["http://me:secret@host", "http://:secret@host", "http://host?key=secret"])
def test_an_engine_url_holds_no_key(url):
    with pytest.raises(BadInput, match="no key in it"):
        Settings("m", engine_urls=[url])


@pytest.mark.parametrize("listed", [[1], {"x": {}}, {"1": {}}, {"1": {"content": 5}}])
def test_malformed_added_tokens_are_bad_input(tmp_path, listed):
    from tokenizers import Tokenizer, models

    Tokenizer(models.BPE()).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": LOOP, "added_tokens_decoder": listed}))
    with pytest.raises(BadInput, match="'added_tokens_decoder' is malformed"):
        validate(Settings(str(tmp_path)), engine=False)


def spots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from spots(value[key])


@pytest.mark.slow
@pytest.mark.parametrize("name", qwen.PARSERS)
async def test_fuzzed_bodies_never_get_a_500(name):
    text = [{"type": "text", "text": "a"}]
    call = {"id": "c", "function": {"name": "bash", "arguments": '{"a": 1}'}}
    blocks = [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "c", "name": "bash", "input": {}}]
    common = {"model": "m", "stream": True, "temperature": 1, "top_k": 1, "seed": 1, "max_tokens": 60, "n": 1}
    common |= {"stop": ["x"], "stop_sequences": ["x"], "tool_choice": {}, "chat_template_kwargs": {"a": 1}}
    common |= {"stream_options": {}, "thinking": {"type": "adaptive"}, "reasoning": {"effort": "low"}}
    chat = [user(text), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "r"}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": text}
    messages = [user(text), {"role": "assistant", "content": blocks}, user([result])]
    items = [user(text), {"type": "reasoning", "summary": text}, {"type": "function_call", **call["function"]}]
    items += [{"type": "custom_tool_call", "name": "p", "input": ""}, {"type": "function_call_output", "output": "r"}]
    inner = [{"type": "function", **TOOLS[0]["function"]}, {"type": "custom", "name": "p"}]
    anthropic = {"system": text, "messages": messages, "tools": [{"name": "bash", "input_schema": SCHEMA}]}
    seeds = {
        "chat/completions": {"messages": chat, "tools": TOOLS},
        "messages": anthropic,
        "messages/count_tokens": anthropic,
        "responses": {"input": items, "tools": [{"type": "namespace", "name": "n", "tools": inner}, *inner]},
    }
    junk = [
        None,
        True,
        0,
        -1,
        2**70,
        1.5,
        "",
        "assistant",
        "system",
        "tool",
        "<|im_end|>",
        "\ud800",
        [],
        {},
        [[]],
        [{}],
    ]
    dice, statuses = random.Random(name), set()
    async with rig(lambda prompt: dice.choice([LS, qwen.call_text(name, "bash", timeout=1), ""]), name) as r:
        for _ in range(700):
            route = dice.choice(list(seeds))
            body = json.loads(json.dumps(common | seeds[route]))
            for _ in range(dice.randint(1, 2)):
                holder, key = dice.choice(list(spots(body)))
                holder[key] = copy.deepcopy(dice.choice(junk))
                if dice.random() < 0.2:
                    del holder[key]
            async with r.post(route, body) as response:
                statuses.add(response.status)
                assert response.status == 400 or '"error":{' not in await response.text(), body
    assert statuses == {200, 400}


@pytest.mark.slow
async def test_the_command_serves_without_torch(tmp_path):
    import aiohttp

    (tmp_path / "replies.json").write_text('["Hello."]')
    (tmp_path / "torch.py").write_text("raise SystemExit('the gateway must not import torch')")
    environment = os.environ | {"UNI_AGENT_ADMIN_KEY": "secret", "PYTHONPATH": str(tmp_path)}
    folder, started = qwen.checkpoint(), []

    async def start(*command):
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, cwd=ROOT))
        return (await asyncio.to_thread(started[-1].stdout.readline)).split()[-1]

    try:
        files = ["--replies", tmp_path / "replies.json", "--records", tmp_path / "records"]
        engine = await start(sys.executable, "-m", "tests.support.engine", *files)
        url = await start(*UNI_AGENT, "gateway", "--model-path", folder, "--engine-url", engine, "--port", "0")
        async with Admin(url, "secret") as admin, aiohttp.ClientSession() as http:
            assert await admin.healthy()
            grant = await admin.create()
            await http.post(grant.base_url + "/messages", json=ask("messages"), headers={"x-api-key": grant.api_key})
            assert_exact(*await admin.finalize(grant.session_id), read_records(tmp_path / "records"))
    finally:
        for process in started:
            process.terminate()
            process.communicate()
    assert started[1].returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "flags", "words"),
    [
        ("", [], "UNI_AGENT_ADMIN_KEY"),
        ("k", [], "needs --engine-url"),
        ("k", ["--engine-url", "host:8000"], "server's root"),
        ("k", ["--engine", "cpu", "--tool-parser", "qwen"], "qwen3_coder"),
        ("k", ["--engine", "cpu"], "is not a folder"),
    ],
)
def test_the_command_refuses_bad_input(tmp_path, key, flags, words):
    command = [*UNI_AGENT, "gateway", "--model-path", tmp_path / "absent", *flags]
    done = subprocess.run(command, env=os.environ | {"UNI_AGENT_ADMIN_KEY": key}, capture_output=True, text=True)
    assert done.returncode == 2
    assert words in done.stderr
