"""The gateway's processor time for each streamed token, on each wire format and behind each engine.

The gateway (the real command) and the engine are processes of their own. The engine's events have the real servers'
form, and each is a write of its own. Half of each reply is reasoning. The time is the gateway's whole process, user
and system, so it includes the sockets and the start and end of each request.
"""

import asyncio
import json
import sys

import aiohttp
import orjson
from aiohttp import web

from benchmarks.gateway import LINE, cpu_seconds, serve, started
from tests.support import qwen
from uni_agent.gateway import Admin

ROUTES = ("chat/completions", "messages", "responses")
# The engine, whether it heeds `stream_interval`, streams at once, tokens in each, and tokens a second in each.
CASES = {
    "vllm": ("vllm", True, 64, 500, 100),
    "vllm_one_token_in_each_event": ("vllm", False, 64, 500, 100),
    "vllm_one_token_in_each_event_at_full_speed": ("vllm", False, 1, 16_000, None),
    "sglang_incremental": ("sglang-incremental", True, 64, 500, 100),
    "sglang_cumulative_500": ("sglang", True, 64, 500, 100),
    "sglang_cumulative_8000": ("sglang", True, 1, 8000, 2000),
    "sglang_cumulative_32000": ("sglang", True, 1, 32_000, 2000),
}


def vllm_event(ids, start, end, _):
    new = ids[start:end]
    logprobs = {"text_offset": [5 * start] * len(new), "token_logprobs": [-0.2512345612049103] * len(new)}
    logprobs |= {"tokens": [" word"] * len(new), "top_logprobs": [{" word": -0.2512345612049103}] * len(new)}
    choice = {"index": 0, "text": " word" * len(new), "logprobs": logprobs, "stop_reason": None}
    choice |= {"finish_reason": "stop" if end == len(ids) else None, "prompt_token_ids": None, "token_ids": new}
    return {"id": "cmpl-" + "0" * 16, "object": "text_completion", "created": 0, "model": "m", "choices": [choice]}


def sglang_event(ids, start, end, triples):
    meta = {"id": "0" * 32, "finish_reason": {"type": "stop"} if end == len(ids) else None, "completion_tokens": end}
    meta["output_token_logprobs"] = triples[start:end]
    return {"text": " word" * (end - start), "output_ids": ids[start:end], "meta_info": meta}


async def serve_engine(case):
    kind, heeds, _, tokens, rate = CASES[case]
    encode = qwen.load_tokenizer().encode
    half = (encode(LINE).ids * tokens)[: tokens // 2 - 1]
    ids = [*half, *encode("</think>").ids, *half, qwen.IM_END]
    triples = [(-0.2512345612049103, token, None) for token in ids]
    event = vllm_event if kind == "vllm" else sglang_event

    async def generate(request):
        body = await request.json()
        step = body.get("sampling_params", body).get("stream_interval", 1) if heeds else 1
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for start in range(0, tokens, step):
            data = event(ids, 0 if kind == "sglang" else start, min(start + step, tokens), triples)
            await response.write(b"data: %b\n\n" % orjson.dumps(data))
            await asyncio.sleep(step / rate if rate else 0)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def info(request):
        flags = {"stream_interval": 1, "incremental_streaming_output": kind == "sglang-incremental"}
        return web.json_response({"max_req_len": qwen.MAX_MODEL_LEN, **flags})

    await serve(web.post("/v1/completions", generate), web.post("/generate", generate), web.get("/server_info", info))


async def stream(http, admin, route):
    grant = await admin.create()
    body = {"input" if route == "responses" else "messages": [{"role": "user", "content": "Go."}], "stream": True}
    async with http.post(f"{grant.base_url}/{route}", json=body, headers={"x-api-key": grant.api_key}) as response:
        assert b"keep" in await response.read()
    return len((await admin.finalize(grant.session_id))[0]["response_ids"])


async def measure(case):
    kind, _, streams, *_ = CASES[case]
    figures = {}
    with started("-m", "benchmarks.gateway_stream", "engine", case) as (_, engine_url):
        flags = ["--model-path", qwen.checkpoint("qwen3_6"), "--engine-url", engine_url, "--engine", kind.split("-")[0]]
        with started("-m", "uni_agent", "gateway", *flags) as (pid, url):
            async with aiohttp.ClientSession() as http, Admin(url, "benchmark") as admin:
                for route in ROUTES if kind == "vllm" else ROUTES[:1]:
                    before = cpu_seconds(pid)
                    tokens = sum(await asyncio.gather(*(stream(http, admin, route) for _ in range(streams))))
                    figures[route] = round((cpu_seconds(pid) - before) / tokens * 1e6, 1)
    return figures


if __name__ == "__main__":
    if sys.argv[1:2] == ["engine"]:
        asyncio.run(serve_engine(sys.argv[2]))
    else:
        for name in sys.argv[1:] or CASES:
            print(f"{name}: {json.dumps(asyncio.run(measure(name)))} microseconds a token", flush=True)
