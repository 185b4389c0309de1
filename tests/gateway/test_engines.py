import asyncio
import json
from unittest import mock

import pytest

from tests.gateway.rig import LS, ROUTES, SCHEMA, TOOLS, ask, rig, user
from tests.support import qwen
from tests.support.engine import Reply, ScriptedEngine, assert_exact
from uni_agent.gateway import Admin, Engine, Gateway, Output, SessionOptions, Settings
from uni_agent.gateway.engines import sglang

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("engine", ["vllm", "sglang"])


@both
async def test_a_fault_is_never_an_answer(engine):
    faults = [Reply("Half.", finish=finish) for finish in ("abort", "die")] + [Reply("Boom.", status=500)]
    faults += [Reply("Half an answer.", logprobs=logprobs) for logprobs in ("none", "fewer", "floor", "logits")]
    async with rig(engine=engine) as r:
        for fault in [each for each in faults if each.finish != "die"]:
            r.engine.script = lambda prompt, fault=fault: fault
            await r.call("chat/completions", ask("chat"), status=503 if fault.status == 500 else 502)
        for route in ROUTES:
            for fault in faults:
                r.engine.script = lambda prompt, fault=fault: fault
                async with r.post(route, ask(route, stream=True)) as response:
                    text = await response.text()
                assert response.status >= 500 or '"error":{' in text
                assert not any(end in text for end in ("[DONE]", "message_stop", "response.completed"))
        assert r.finalize() == []


async def test_a_call_is_not_sent_before_its_reply_has_ended():
    gate = asyncio.Event()
    async with rig([Reply(f"So.{LS}" + " more" * 200, finish="abort", gate=gate, gate_at=150)], keep_alive=0.05) as r:
        response = await r.post("chat/completions", ask("chat", stream=True, tools=TOOLS))
        sent = await response.content.readuntil(b'"content":"S') + await response.content.readuntil(b"keep-alive")
        gate.set()
        sent += await response.content.read()
    assert b"aborted" in sent and b"tool_calls" not in sent


@both
@pytest.mark.parametrize("stream", [False, True])
async def test_an_engine_that_allows_less_than_it_lists_answers_what_fits_and_its_limit_is_reported(engine, stream):
    async with rig(lambda prompt: "Hi.", engine=engine) as r:
        r.engine.capacity = 100
        await r.call("responses", ask("responses", stream=stream))
        refusal = await r.call("responses", ask("responses", "word " * 200, stream=stream), 400)
        assert_exact(*r.finalize(), r.engine.records)
    assert refusal["error"]["code"] == "context_length_exceeded"
    assert f"context length is {94 if engine == 'sglang' else 100} tokens" in refusal["error"]["message"]


async def test_a_prompt_that_sglang_truncated_is_an_overflow():
    async with rig(lambda prompt: "Hi.", engine="sglang") as r:
        r.engine.capacity, r.engine.truncate = 100, True
        refusal = await r.call("messages", ask("messages", "word " * 200), 400)
        assert r.finalize() == []
    assert refusal["error"]["message"] == "prompt is too long: 209 tokens > 94 maximum"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("last", ["word " * 200, LS.replace("ls", "word " * 200)], ids=["in text", "in a call"])
async def test_no_call_of_a_reply_that_was_cut_off_is_delivered(route, stream, last):
    tools = {
        "chat/completions": TOOLS,
        "messages": [{"name": "bash", "input_schema": SCHEMA}],
        "responses": [{"type": "function", "name": "bash", "parameters": SCHEMA}],
    }
    body = ask(route, stream=stream, tools=tools[route])
    async with rig(lambda prompt: f"So.{LS}{last}") as r:
        whole = str(await r.call(route, body))
        r.session(max_tokens_per_turn=100)
        cut_off = str(await r.call(route, body))
        assert_exact(*r.finalize(), r.engine.records[1:])
    assert "/testbed" in whole and "/testbed" not in cut_off
    assert {"chat/completions": "length", "messages": "max_tokens", "responses": "incomplete"}[route] in cut_off


@pytest.mark.parametrize(("engine", "kind"), [("vllm", "raw"), ("sglang", "temperature")])
async def test_a_trajectory_records_the_kind_of_its_logprobs_also_after_a_restart_with_other_flags(engine, kind):
    async with ScriptedEngine(lambda prompt: "Hi.") as first, rig(engine=engine, engine_urls=[first.url]) as r:
        await r.chat(user("Go."))
        assert r.finalize()[0]["logprobs_kind"] == kind
        r.session()
        history = [user("Go."), await r.chat(user("Go.")), user("On.")]
        await first.__aexit__()
        await r.call("messages", ask("messages"), status=503)
        async with ScriptedEngine(lambda prompt: "Hi.", port=first.port) as second:
            second.logprobs_kind = "processed"
            await r.chat(user("Another."))
            await r.chat(*history)
        assert [each["logprobs_kind"] for each in r.finalize()] == ["processed", "mixed"]


async def test_sglangs_nan_is_no_answer_and_a_full_queue_is_routed_around():
    async with rig([Reply("Half", finish={"type": "stop", "matched": "NaN happened"})], engine="sglang") as r:
        assert "NaN happened" in str(await r.call("messages", ask("messages"), 502))
    full = Reply(finish={"type": "abort", "status_code": 503, "message": "The request queue is full."})
    script = iter([full, "Hi."])
    async with ScriptedEngine(lambda _: next(script)) as a, ScriptedEngine(lambda _: next(script)) as b:
        async with rig(engine="sglang", engine_urls=[a.url, b.url]) as r:
            assert "message_stop" in await r.call("messages", ask("messages", stream=True))
        assert len(a.records) == len(b.records) == 1


async def test_a_temperature_that_vllm_refuses_is_the_clients_fault():
    async with rig() as r:
        assert "from 0 to 2" in str(await r.call("responses", ask("responses", temperature=3), 400))


async def test_sglangs_incremental_stream():
    async with rig(["a a a a a a a a"], engine="sglang") as r:
        r.engine.incremental = True
        await r.call("chat/completions", ask("chat", stream=True, seed=1, top_k=0))
        assert_exact(*r.finalize(), r.engine.records)


async def test_the_sessions_values_win_and_limits_clamp():
    async with rig(lambda prompt: "word " * 99) as r:
        r.session(sampling_params={"temperature": 0.5}, max_total_tokens=30)
        await r.chat(user("Hi."), tools=None, temperature=1, top_p=0.7, max_tokens=32000)
        record = r.engine.records[0]
        assert [record.params[key] for key in ("temperature", "top_p")] == [0.5, 0.7]
        assert (len(record.prompt + record.sampled), r.finish) == (30, "length")
        r.session(max_response_tokens=25, max_tokens_per_turn=10, max_prompt_tokens=12)
        reply = await r.chat(user("Hi."), tools=None)
        await r.chat(user("Hi."), reply, user("On."), tools=None)
        await r.call("responses", ask("responses", "word " * 9), status=400)
        (trajectory,) = r.finalize()
        assert (len(r.engine.records[1].sampled), len(trajectory["response_ids"])) == (10, 25)


@both
@pytest.mark.parametrize("stream", [False, True])
async def test_overflow_is_a_400_in_each_clients_words(engine, stream):
    async with rig(lambda prompt: Reply("exceeds the maximum allowed length", status=400), engine=engine) as r:
        r.session(max_total_tokens=50)
        for text in ("word " * 60, "Only the engine refuses this."):
            chat, messages, responses = [(await r.call(w, ask(w, text, stream=stream), 400))["error"] for w in ROUTES]
            assert chat["code"] == responses["code"] == "context_length_exceeded"
            assert "maximum context length" in chat["message"]
            assert messages["message"].startswith("prompt is too long: ")
            assert "word" not in text or messages["message"].endswith(" 69 tokens > 50 maximum")


@pytest.mark.parametrize(("route", "ping"), list(zip(ROUTES, [b": keep-alive", b"ping", b"in_progress"], strict=True)))
async def test_a_queued_stream_gets_keep_alives_and_ends_with_its_session(route, ping):
    async with rig([Reply("Late.", gate=asyncio.Event())], keep_alive=0.01) as r:
        response = await r.post(route, ask(route, stream=True))
        for _ in range(6):
            assert (await response.content.readuntil(ping)).endswith(ping)
        assert r.finalize() == []
        assert b"no such session" in await response.content.read()


@both
async def test_sessions_spread_stick_and_leave_a_dead_replica(engine):
    a, b = [await ScriptedEngine(lambda prompt: "Hi.").__aenter__() for _ in range(2)]
    async with rig(engine=engine, engine_urls=[a.url, b.url + "/v1"]) as r:
        grants = [r.session() for _ in range(2)]
        for r.grant in (*grants, grants[0], grants[0]):
            await r.chat(user("Go."))
        assert (len(a.records), len(b.records)) == (3, 1)
        await a.__aexit__()
        await r.chat(user("Go."))
        assert len(b.records) == 2
        assert (await r.http.get(r.gateway.url + "/health")).status == 200
        await b.__aexit__()
        assert (await r.http.get(r.gateway.url + "/health")).status == 503
        await r.call("messages", ask("messages"), status=503)
        async with a:
            assert (await r.http.get(r.gateway.url + "/health")).status == 200
            await r.chat(user("Go."))


async def test_an_engine_that_does_not_stream_carries_versions_and_experts():
    class Whole(Engine):
        step = 6

        async def generate(self, generation):
            self.step += 1
            rows = [[token % 8] for token in [*generation.prompt.tolist(), 40, qwen.IM_END]]
            yield Output([40, qwen.IM_END], [-1.0, -2.0], "stop", self.step, self.step + 1, rows)

    async with rig(given=Whole()) as r, Admin(r.gateway.url, r.gateway.settings.admin_key) as admin:
        await r.chat(user("Go."), await r.chat(user("Go.")), user("On."))
        (trajectory,) = await admin.finalize(r.grant.session_id)
    assert (trajectory["min_global_steps"], trajectory["max_global_steps"]) == (7, 9)
    assert trajectory["logprobs_kind"] == "unknown"
    assert trajectory["routed_experts"] == [[t % 8] for t in trajectory["prompt_ids"] + trajectory["response_ids"]]


async def test_one_forward_pass_reproduces_the_cpu_engines_logprobs(caplog):
    import openai
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = str(qwen.smol())
    options = SessionOptions({"temperature": 0.8, "top_p": 0.9, "top_k": 50, "seed": 1}, max_tokens_per_turn=8)
    async with Gateway(Settings(folder, "hermes", "cpu")) as gateway:
        grant, messages = gateway.create(options), []
        async with openai.AsyncOpenAI(base_url=grant.base_url, api_key=grant.api_key) as client:
            for text in ("Say hi.", "Count to twenty.", "What is <|im_end|>?"):
                messages.append(user(text))
                answer = await client.chat.completions.create(model="m", messages=messages)
                messages.append(answer.choices[0].message)
            assert gateway.engine.tokens_run == answer.usage.total_tokens - 1  # the cache ran no token twice
            await client.chat.completions.create(model="m", messages=messages[:3])  # the cache goes back
        trajectories = gateway.finalize(grant.session_id)
    assert "ignores tools" in caplog.text
    assert [each["num_turns"] for each in trajectories] == [3, 2]
    first = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages[:1], add_generation_prompt=True, return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for each in trajectories:
        assert (each["prompt_ids"], each["logprobs_kind"]) == (first["input_ids"], "raw")
        with torch.no_grad():
            logits = model(torch.tensor([each["prompt_ids"] + each["response_ids"]])).logits[0]
        scores = logits[len(each["prompt_ids"]) - 1 : -1].log_softmax(-1)
        again = scores.gather(1, torch.tensor(each["response_ids"])[:, None])[:, 0] * torch.tensor(
            each["response_mask"]
        )
        assert again.tolist() == pytest.approx(each["response_logprobs"], abs=1e-3)


@both
@pytest.mark.parametrize("stream", [False, True])
async def test_the_engines_count_of_cached_tokens_is_in_each_apis_usage(engine, stream):
    usages = {}
    async with rig(lambda prompt: "Hello there.", engine=engine) as r:
        r.engine.cached_tokens = 4
        for route in ROUTES:
            answer = await r.call(route, ask(route, stream=stream, stream_options={"include_usage": True}))
            if stream:
                last = [line for line in answer.splitlines() if '"usage"' in line][-1]
                answer = json.loads(last.removeprefix("data: "))
            usages[route] = answer.get("response", answer)["usage"]
        prompt = len(r.engine.records[0].prompt)
    chat, messages, responses = usages.values()
    assert (chat["prompt_tokens"], chat["prompt_tokens_details"]["cached_tokens"]) == (prompt, 4)
    assert (messages["input_tokens"], messages["cache_read_input_tokens"]) == (prompt - 4, 4)
    assert (responses["input_tokens"], responses["input_tokens_details"]["cached_tokens"]) == (prompt, 4)


@pytest.mark.parametrize("finish", ["stop", "abort"])
async def test_a_long_cumulative_stream_is_exact_though_few_of_its_events_are_parsed(finish):
    async with rig([Reply("word " * 1000, finish=finish)], engine="sglang") as r:
        with mock.patch.object(sglang, "parse_event", wraps=sglang.parse_event) as parse:
            answer = await r.call("chat/completions", ask("chat", stream=True))
        sizes = [len(call.args[0]) for call in parse.call_args_list]
        assert sum(size for size in sizes if size > 8192) < 7 * max(sizes)
        if finish == "abort":
            assert "aborted" in answer and r.finalize() == []
        else:
            assert_exact(*r.finalize(), r.engine.records)


async def test_reasoning_and_a_stop_text_are_counted_to_the_token_within_one_output():
    encode = qwen.load_tokenizer().encode
    thought, kept = encode("Hmm 🧬.\n</think>").ids, encode("\n\nOne 𠜎").ids
    async with rig([Reply(ids=[*thought, *kept, *encode(" two three").ids, qwen.IM_END])], "qwen3_6") as r:
        answer = await r.call("chat/completions", ask("chat", stop=["𠜎"]))
        assert r.finalize()[0]["response_ids"] == thought + kept
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(thought)
