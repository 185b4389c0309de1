"""`uni-agent run` through its gateway, in real sandboxes and real time, against simulated replicas.

python -m benchmarks.scheduling.product WORKLOAD_NUMBER [flags of run, such as --cache-tokens 0]
"""

import asyncio
import contextlib
import re
import sys
import tempfile
import time
from collections import defaultdict

import orjson
from aiohttp import web

from benchmarks.scheduling.engine import Engine, Request, block_keys
from benchmarks.scheduling.workloads import WORKLOADS
from tests.support.qwen import IM_END, MAX_MODEL_LEN, call_text, checkpoint, load_tokenizer
from tests.support.runs import Workspace, command_row


class Script:
    """Each reply names its plan and turn, so that the next request shows where it is."""

    def __init__(self, plans):
        self.plans, self.tokenizer, self.unused = plans, load_tokenizer(), defaultdict(list)
        for number, plan in enumerate(plans):
            self.unused[plan.row].append(number)

    def reply(self, prompt):
        text = self.tokenizer.decode(prompt[-700:])
        if marks := re.findall(r"# plan (\d+) turn (\d+)", text):
            number, at = int(marks[-1][0]), int(marks[-1][1]) + 1
        elif row := re.search(r"Row (\d+)\.", text):
            number, at = self.unused[int(row[1])].pop(), 0
        else:
            return [IM_END]  # the gateway's probe
        turns = self.plans[number].turns
        turn = turns[at]
        command = (
            f"sleep {turn.tool_seconds:.2f}; printf ' a%.0s' {{1..{turn.result_tokens - 40}}} # plan {number} turn {at}"
        )
        call = (
            call_text("qwen3_coder", "submit")
            if at == len(turns) - 1
            else call_text("qwen3_coder", "shell", command=command)
        )
        return [*self.tokenizer.encode(call, add_special_tokens=False).ids, IM_END]


class Replica:
    """vLLM's routes, in front of the simulated engine."""

    def __init__(self, cache_tokens, script):
        self.engine, self.cache_tokens, self.script, self.work = (
            Engine(cache_tokens),
            cache_tokens,
            script,
            asyncio.Event(),
        )

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=1 << 26)
        app.add_routes([web.get("/v1/models", self.models), web.get("/metrics", self.metrics)])
        app.add_routes([web.post("/v1/completions", self.complete)])
        runner, stepping = web.AppRunner(app, access_log=None), asyncio.create_task(self.step())
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            stepping.cancel()
            await runner.cleanup()

    async def step(self):
        while await self.work.wait():
            due = time.monotonic()
            while self.engine.busy:
                seconds, done = self.engine.step()
                await asyncio.sleep((due := due + seconds) - time.monotonic())
                for request in done:
                    self.engine.finish(request)
            self.work.clear()

    async def models(self, _):
        return web.json_response({"data": [{"id": "simulated", "max_model_len": MAX_MODEL_LEN}]})

    async def metrics(self, _):
        lines = [f'vllm:cache_config_info{{kv_cache_size_tokens="{self.cache_tokens}"}} 1.0']
        lines += [f"vllm:prefix_cache_{name}_total {getattr(self.engine, name)}" for name in ("hits", "queries")]
        return web.Response(text="\n".join(lines))

    async def complete(self, http):
        prompt, done = orjson.loads(await http.read())["prompt"], asyncio.get_running_loop().create_future()
        ids = self.script.reply(prompt)
        self.engine.waiting.append(Request(block_keys(prompt + ids[:-1]), len(prompt), len(ids), done.set_result))
        self.work.set()
        await done
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-0.1] * len(ids)}, "finish_reason": "stop"}
        return web.Response(body=orjson.dumps({"choices": [choice]}), content_type="application/json")


async def measure(workload, folder, flags):
    plans = workload.plans(1)
    script, sizes = Script(plans), {plan.row: plan.row_tokens for plan in plans}
    rows = [
        command_row(f"r{row}", prompt=f"{row}{' a' * size} Row {row}.", verify="true") for row, size in sizes.items()
    ]
    space = Workspace(folder, rows, {"name": "command", "agent": {"max_steps": 1000}})
    replicas = [Replica(workload.cache_tokens(plans), script) for _ in range(workload.replicas)]
    async with contextlib.AsyncExitStack() as stack:
        urls = [f"--engine-url={await stack.enter_async_context(replica.serving())}" for replica in replicas]
        started = time.monotonic()
        run = space.start("--model-path", checkpoint(), *urls, "--n", workload.n, "--concurrency", len(plans), *flags)
        run = await asyncio.to_thread(space.finish, run, 3600)
    assert run.outcomes == ["resolved"] * len(plans)
    hits, queries = (sum(getattr(each.engine, name) for each in replicas) for name in ("hits", "queries"))
    print(f"{workload.name} {' '.join(flags)}: {time.monotonic() - started:.0f} s, {hits / queries:.0%} cached")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(WORKLOADS[int(sys.argv[1])], folder, sys.argv[2:]))
