"""The gateway on the real vLLM and SGLang servers with SmolLM2: logprobs, the end of the context, and `doctor`."""

import json

import aiohttp
import pytest

from tests.servers.kit import ROUTES, assert_logprobs_match, gateway_client, gateway_flags
from tests.support.engine import ScriptedEngine
from tests.support.parts import UNI_AGENT
from tests.support.qwen import smol, template_file
from tests.support.runs import Workspace
from tests.support.servers import serve
from uni_agent.service.scheduling.engines import read_cache

pytestmark = pytest.mark.slow

CONTEXT = 256
# test_agents.py covers the other setting of each server: both give raw logprobs there.
KINDS = {"vllm": "processed", "sglang": "temperature"}


@pytest.fixture(scope="module", params=list(KINDS))
def started(request):
    """vLLM has a tool parser, and SmolLM2's template, which drops tools. SGLang has Qwen's template and no parser,
    and lists a context that is twice what its KV cache holds."""
    if request.param == "vllm":
        flags = ["--logprobs-mode", "processed_logprobs", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        starting = serve("vllm", smol(), *flags, "--enable-prompt-tokens-details", context=CONTEXT)
    else:
        flags = ["--chat-template", template_file("qwen3_coder")]
        starting = serve("sglang", smol(), *flags, context=2 * CONTEXT, cache_tokens=CONTEXT)
    with starting as server:
        yield server


@pytest.fixture
def server(started):
    with started.network.entered():
        yield started


async def test_logprobs_match_a_fresh_forward_pass(server):
    await assert_logprobs_match(server, KINDS[server.kind])


async def test_a_stream_of_several_events_is_exact_and_counts_cached_tokens(server):
    """The gateway asks for several tokens in each event. The second request finds the first's prompt in the cache."""
    messages = [{"role": "user", "content": "Count from one to a hundred. " * 20}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 70, "stream_options": {"include_usage": True}}
    async with gateway_client(server) as client:
        await client.open()
        await client.request("chat/completions", body)
        _, text = await client.request("chat/completions", body | {"stream": True})
        whole, streamed = await client.finalize()
    assert len(whole["response_ids"]) == 70 and streamed["response_ids"] == whole["response_ids"]
    assert streamed["response_logprobs"] == pytest.approx(whole["response_logprobs"], abs=1e-3)
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    assert 4 < len(events) < 12 and events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 128


def test_doctor_names_the_kind_of_logprobs_and_the_flag_for_the_other(server, tmp_path):
    config = {"name": "command", "agent": {"model": {"max_tokens_per_turn": 4}}}
    run = Workspace(tmp_path, config=config).run(*gateway_flags(server), command=[*UNI_AGENT, "doctor"])
    flag = {"vllm": "--logprobs-mode raw_logprobs", "sglang": "SGLANG_RETURN_ORIGINAL_LOGPROB=1"}[server.kind]
    assert f"logprobs: {KINDS[server.kind]}: " in run.out and flag in run.out


@pytest.mark.parametrize("command", ["doctor", "run"])
def test_a_server_that_cannot_use_tools_is_reported_and_scores_nothing(server, tmp_path, command):
    run = Workspace(tmp_path).run("--base-url", server.base_url, command=[*UNI_AGENT, command])
    assert run.status != 0
    assert {"vllm": "template drops the tools", "sglang": "no tool parser"}[server.kind] in run.out + run.err
    assert not run.result or "wrong_answer" not in run.outcomes


async def test_the_gateway_lists_the_context_that_the_server_can_use(server):
    async with gateway_client(server) as client:
        await client.open()
        _, models = await client.request("models")
    assert models["data"][0]["max_model_len"] == CONTEXT


@pytest.mark.parametrize("route", ROUTES)
async def test_at_the_end_of_the_context_a_request_gets_a_reply_or_the_servers_true_limit(server, route):
    """Every prompt length around the limit, with a `max_tokens` far above the context, streamed and not."""
    longest = {"vllm": CONTEXT - 1, "sglang": CONTEXT - 6}[server.kind]
    key, cap = ("input", "max_output_tokens") if route == "responses" else ("messages", "max_tokens")
    async with gateway_client(server) as client:
        await client.open()
        _, counted = await client.request("messages/count_tokens", {"messages": [{"role": "user", "content": "a"}]})
        for length in range(CONTEXT - 8, CONTEXT + 3):
            await client.open()
            messages = [{"role": "user", "content": "a" + " a" * (length - counted["input_tokens"])}]
            status, answer = await client.request(route, {key: messages, cap: 32000, "stream": length % 2 == 0})
            trajectories = await client.finalize()
            if length <= longest:
                assert status == 200, answer
                (trajectory,) = trajectories
                assert len(trajectory["prompt_ids"]) == length
                assert 0 < len(trajectory["response_ids"]) <= CONTEXT - length
                continue
            assert (status, trajectories) == (400, []), answer
            limit = CONTEXT if length >= CONTEXT - 1 else longest
            if route == "messages":
                expected = f"prompt is too long: {length} tokens > {min(limit, length - 1)} maximum"
            else:
                expected = f"context length is {limit} tokens. However, your messages resulted in {length} tokens"
            assert expected in answer["error"]["message"]


def generate_request(kind, prompt_length, max_tokens, stream=False, **sampling):
    prompt = [1000] * prompt_length
    if kind == "vllm":
        body = {"prompt": prompt, "max_tokens": max_tokens, "logprobs": 0, "return_token_ids": True, **sampling}
        return "/v1/completions", body | {"stream": stream}
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": max_tokens, **sampling}, "return_logprob": True}
    return "/generate", body | {"stream": stream}


def assert_part_of(mock, real):
    """The mock's JSON has no key that the real one lacks, and its error is the start of the real one's."""
    if mock is None or real is None:  # a stream's first event may or may not have a finish reason
        return
    if isinstance(mock, dict):
        for key, value in mock.items():
            if key in ("error", "message") and isinstance(value, str):
                assert real[key].startswith(value.removesuffix("."))
            else:
                assert_part_of(value, real[key])
    elif isinstance(mock, list):
        assert_part_of(mock[0], real[0])
    else:
        assert type(mock) is type(real)


async def test_the_scripted_engine_answers_as_the_real_server_does(server):
    cases = [(5, 1), (CONTEXT - 6, 1), (CONTEXT - 6, 7), (CONTEXT - 5, 1), (CONTEXT, 1), (CONTEXT + 1, 1)]
    requests = [generate_request(server.kind, *case, stream) for case in cases for stream in (False, True)]
    requests.append(generate_request(server.kind, 5, CONTEXT + 1))
    refused = [{"temperature": 3}] if server.kind == "vllm" else [{"top_k": 0}, {"seed": 1}]
    requests += [generate_request(server.kind, 5, 1, **sampling) for sampling in refused]
    async with (
        ScriptedEngine(lambda prompt: "word " * 20, server.model, max_model_len=CONTEXT) as mock,
        aiohttp.ClientSession() as http,
    ):
        for path, body in requests:
            answers = []
            for url in (mock.url, server.url):
                async with http.post(url + path, json=body) as response:
                    first_event = (await response.text()).removeprefix("data: ").partition("\n")[0]
                    answers.append((response.status, response.content_type, json.loads(first_event)))
            print(*answers, sep="\n")
            assert answers[0][:2] == answers[1][:2]
            assert_part_of(answers[0][2], answers[1][2])


async def test_the_size_of_the_cache_is_read_from_the_server(server):
    async with aiohttp.ClientSession() as client:
        report = await read_cache(client, server.url)
    assert report.tokens == CONTEXT if server.kind == "sglang" else 8000 < report.tokens < 9000
