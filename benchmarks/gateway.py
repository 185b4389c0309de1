"""What the gateway costs: a turn at 100,000 tokens, turns per second per core, and the memory of 1,000 sessions.

The gateway (the real command) and the engine are processes of their own. The engine answers at once, so nothing
hides the gateway's work: it parses the prompt, as any engine must, and echoes it, as vLLM does. The direct client
holds the same tokens as a list. Both clients serialise their request and parse the reply inside the timed span.
The `no_echo` figures are against an engine that sends no prompt back, which makes the direct request cheaper.
`cpu_ratio` compares the processor time of all three processes, so a busy machine disturbs it less than `turn_ratio`.
With the argument `turn`, only the long turn is measured.
"""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import orjson
from aiohttp import web

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.support import qwen  # noqa: E402
from uni_agent.gateway import Admin  # noqa: E402

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "shell", "description": "Run a command.", "parameters": SCHEMA}}]
REPLY = "I will read the file next.\n\n" + qwen.call_text("qwen3_coder", "shell", command="sed -n 1,80p src/app.py")
LINE = "    result = compute(value, index + offset)  # keep the order\n"  # 15 tokens


async def serve_engine(echo):
    ids = [*qwen.load_tokenizer().encode(REPLY).ids, qwen.IM_END]

    async def complete(request):
        body = orjson.loads(await request.read())
        sampled = ids if body["max_tokens"] < 1000 else [1200] * body["max_tokens"]
        choice = {"text": "", "token_ids": sampled, "finish_reason": "stop"}
        choice["prompt_token_ids"] = body["prompt"] if echo else None
        choice["logprobs"] = {"token_logprobs": [-0.25] * len(sampled)}
        return web.Response(body=orjson.dumps({"choices": [choice]}), content_type="application/json")

    await serve(web.post("/v1/completions", complete))


async def serve(*routes):
    """Be an engine with these routes, and print its URL."""

    async def models(request):
        return web.json_response({"data": [{"id": "m", "max_model_len": qwen.MAX_MODEL_LEN}]})

    app = web.Application(client_max_size=2**26)
    app.add_routes([*routes, web.get("/v1/models", models)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


@contextlib.contextmanager
def started(*arguments):
    """A server's process id and URL."""
    environment = os.environ | {"UNI_AGENT_ADMIN_KEY": "benchmark"}
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, env=environment, cwd=ROOT) as process:
        try:
            yield process.pid, process.stdout.readline().decode().split()[-1]
        finally:
            process.terminate()


async def post(http, url, body, key=""):
    headers = {"Content-Type": "application/json", "x-api-key": key}
    async with http.post(url, data=orjson.dumps(body), headers=headers, raise_for_status=True) as response:
        return orjson.loads(await response.read())


class Agent:
    def __init__(self, http, grant):
        self.http, self.grant = http, grant
        self.messages = [{"role": "user", "content": "Fix the bug."}]
        self.tokens = 0

    async def turn(self, lines, max_tokens=500):
        """Ask for a reply, and answer it with so many lines of output."""
        body = {"model": "m", "messages": self.messages, "tools": TOOLS, "max_tokens": max_tokens}
        answer = await post(self.http, self.grant.base_url + "/chat/completions", body, self.grant.api_key)
        reply, self.tokens = answer["choices"][0]["message"], answer["usage"]["total_tokens"]
        calls = reply.get("tool_calls")
        role = {"role": "tool", "tool_call_id": calls[0]["id"]} if calls else {"role": "user"}
        self.messages += [reply, role | {"content": LINE * lines}]


async def timed(work, pids):
    """The milliseconds on the clock, and then those of each process's processor time."""
    before, own, start = [cpu_seconds(pid) for pid in pids], time.process_time(), time.perf_counter()
    await work
    spent = [time.perf_counter() - start, time.process_time() - own]
    return [1000 * each for each in spent + [cpu_seconds(pid) - was for pid, was in zip(pids, before, strict=True)]]


async def long_turn(http, admin, engine_url, pids, rounds=60):
    """Medians of alternating requests, after a history of about 100 turns of 1,000 tokens."""
    agent, twin = Agent(http, await admin.create()), Agent(http, await admin.create())
    for each in (agent, twin):
        while each.tokens < 100_000:
            await each.turn(lines=64)
    (trajectory,) = await admin.finalize(twin.grant.session_id)
    ids = trajectory["prompt_ids"] + trajectory["response_ids"]
    direct = {"model": "m", "prompt": ids, "max_tokens": 500, "logprobs": 0, "return_token_ids": True}
    through, straight = [], []
    for _ in range(rounds):
        through.append(await timed(agent.turn(lines=4), pids))
        ids += ids[len(ids) - agent.tokens :] if agent.tokens > len(ids) else []
        straight.append(await timed(post(http, engine_url + "/v1/completions", direct), pids))
    await admin.delete(agent.grant.session_id)
    turn, alone = (statistics.median(each[0] for each in times) for times in (through, straight))
    turn_cpu, alone_cpu = (statistics.median(sum(each[1:]) for each in times) for times in (through, straight))
    figures = {"turn_ms": turn, "direct_ms": alone, "turn_ratio": turn / alone, "direct_cpu_ms": alone_cpu}
    own = statistics.median(each[2] for each in through)
    return figures | {"cpu_ratio": turn_cpu / alone_cpu, "gateway_cpu_ms": own}


def cpu_seconds(pid):
    """The processor time of all of a process's threads, user and system."""
    return sum(int(each.read_text().split()[0]) for each in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


async def throughput(http, admin, pid, agents=32, turns=50):
    """Turns for each second of the gateway's processor time, in rollouts that grow to about 25,000 tokens."""

    async def rollout():
        agent = Agent(http, await admin.create())
        for _ in range(turns):
            await agent.turn(lines=30)
        await admin.delete(agent.grant.session_id)

    before = cpu_seconds(pid)
    await asyncio.gather(*(rollout() for _ in range(agents)))
    return {"turns_per_second_per_core": agents * turns / (cpu_seconds(pid) - before)}


async def memory(http, admin, pid, sessions):
    """Nearly every token is a sampled one, which is the costliest kind to keep: it has a logprob."""
    for _ in range(sessions):
        agent = Agent(http, await admin.create())
        for _ in range(4):
            await agent.turn(lines=1, max_tokens=16_000)
        await agent.turn(lines=1)
        assert agent.tokens >= 64_000
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {"live_sessions": sessions, "memory_mb": int(status["VmHWM"].split()[0]) * 1024 / 1e6}


@contextlib.asynccontextmanager
async def rig(engine):
    with started(__file__, "engine", engine) as (engine_pid, engine_url):
        flags = ["--model-path", qwen.checkpoint(), "--engine-url", engine_url]
        with started("-m", "uni_agent", "gateway", *flags) as (pid, url):
            async with aiohttp.ClientSession() as http, Admin(url, "benchmark") as admin:
                yield http, admin, engine_url, (pid, engine_pid)


async def _measure(sessions):
    async with rig("echo") as (http, admin, engine_url, pids):
        figures = await long_turn(http, admin, engine_url, pids) | await throughput(http, admin, pids[0])
        figures |= await memory(http, admin, pids[0], sessions)
    async with rig("no-echo") as parts:
        return figures | {f"no_echo_{key}": value for key, value in (await long_turn(*parts)).items()}


async def print_long_turns():
    for engine in ("echo", "no-echo"):
        async with rig(engine) as parts:
            print(engine, {name: round(value, 2) for name, value in (await long_turn(*parts)).items()})


def measure(sessions: int = 1000) -> dict:
    return {name: round(value, 2) for name, value in asyncio.run(_measure(sessions)).items()}


if __name__ == "__main__":
    if sys.argv[1:2] == ["engine"]:
        asyncio.run(serve_engine(sys.argv[2] == "echo"))
    elif sys.argv[1:2] == ["turn"]:
        asyncio.run(print_long_turns())
    else:
        print(json.dumps(measure(*map(int, sys.argv[1:])), indent=2))
