"""Scheduling by the cache on the real vLLM, and the simulated engine of the benchmarks against its hit counters."""

import asyncio
import random

import aiohttp
import pytest

from benchmarks.scheduling.engine import BLOCK, Engine, Request, block_keys
from tests.support.qwen import call_text
from tests.support.runs import Workspace, command_row
from tests.support.servers import TOOL_PARSER, by_turn, serve, tiny_qwen
from uni_agent.service.scheduling.engines import read_cache

pytestmark = pytest.mark.slow
BYTES_PER_TOKEN = 256  # of the tiny model's KV cache


@pytest.fixture(scope="module")
def started():
    small = ["--kv-cache-memory-bytes", 12_288 * BYTES_PER_TOKEN, "--block-size", 32]
    with serve("vllm", tiny_qwen(), *TOOL_PARSER["vllm"], *small, context=8192, scripted=True) as server:
        yield server


@pytest.fixture
def server(started):
    with started.network.entered():
        yield started


async def counters(server):
    async with aiohttp.ClientSession() as client:
        await asyncio.sleep(0.2)  # vLLM counts a request just after it has answered it
        return await read_cache(client, server.url)


async def hit_rate(server, work):
    before = await counters(server)
    await work
    after = await counters(server)
    return (after.hits - before.hits) / (after.queries - before.queries)


async def test_the_simulated_engine_counts_the_hits_that_vllm_does(server):
    """Eight growing conversations take turns at random, in a cache that holds about half of them."""
    size = (await counters(server)).tokens
    assert 12_000 < size <= 12_288
    rng, engine, server.script = random.Random(0), Engine(size), lambda prompt: ""
    contexts = [[rng.randrange(1000) for _ in range(1500)] for _ in range(8)]

    async def converse():
        async with aiohttp.ClientSession() as client:
            for context in rng.choices(contexts, k=60):
                context += [rng.randrange(1000) for _ in range(300)]
                body = {"model": server.name, "prompt": context, "max_tokens": 1}
                (await client.post(f"{server.base_url}/completions", json=body)).raise_for_status()
                engine.waiting.append(Request(block_keys(context), len(context), 1, lambda _: None))
                while engine.busy:
                    for request in engine.step()[1]:
                        engine.finish(request)

    real = await hit_rate(server, converse())
    print(f"hit rate: vLLM {real:.3f}, simulated {engine.hits / engine.queries:.3f}, in blocks of {BLOCK}")
    assert 0.2 < real < 0.8 and engine.hits / engine.queries == pytest.approx(real, abs=0.01)


async def test_scheduling_raises_the_hit_rate_of_a_small_cache(server, tmp_path):
    step = call_text("qwen3_coder", "shell", command="printf ' a%.0s' {1..100}")
    server.script, rates = by_turn([*[step] * 9, call_text("qwen3_coder", "submit")]), {}
    for name, flags in {"off": ["--cache-tokens", 0], "on": []}.items():
        prompts = [f"{name} {number}{' b' * 1500}" for number in range(12)]
        space = Workspace(
            tmp_path, [command_row(f"t{at}", prompt=each, verify="true") for at, each in enumerate(prompts)]
        )
        process = space.start("--base-url", server.base_url, *flags)
        rates[name] = await hit_rate(
            server, finishing := asyncio.ensure_future(asyncio.to_thread(space.finish, process))
        )
        assert finishing.result().outcomes == ["resolved"] * 12
    print(rates)
    assert rates["on"] > 0.85 and rates["off"] < 0.6 and "of prompt tokens cached" in finishing.result().out
