"""Scheduling in a real service: holding a rollout changes when it runs, and nothing else."""

import asyncio
import contextlib
import json
import re

import aiohttp
import pytest
from aiohttp import test_utils, web

import uni_agent
from tests.support.cluster import offline
from tests.support.engine import ScriptedEngine, assert_exact, by_turn
from tests.support.qwen import call_text, checkpoint, load_tokenizer
from tests.support.runs import SUBMIT, Workspace, command_row, replay
from uni_agent import Service
from uni_agent.agents import Agent, Stop
from uni_agent.config import RunEndpoint
from uni_agent.model import Endpoint
from uni_agent.model.relay import Relay
from uni_agent.scripted import ScriptedModel, Turn
from uni_agent.service.item import Decision
from uni_agent.service.mode import Endpoints
from uni_agent.service.scheduling.endpoint import ScheduledEndpoint
from uni_agent.service.scheduling.engines import Servers, read_cache

pytestmark = pytest.mark.slow

SOLVE = replay(Turn(shell="touch done", delay=0.2), Turn(shell="true", delay=0.2), SUBMIT)


def rows(count, padding=20_000):
    """The scripted model counts 5,000 tokens in each prompt."""
    return [command_row(f"t{number}", prompt=f"Task t{number}. {'x' * padding}") for number in range(count)]


class Watched:
    """A policy that notes how many rollouts were between their first request and their last."""

    def __init__(self):
        self.active, self.most, self.order = set(), 0, []

    def __call__(self, request):
        name = re.search(r"Task (\w+)", request.prompt)[1]
        self.order += [name] * (request.turn == 0)
        self.active = self.active - {name} if request.turn == 2 else self.active | {name}
        self.most = max(self.most, len(self.active))
        return SOLVE(request)


@pytest.mark.parametrize("clock", ["agent", "wall"])
async def test_a_small_cache_admits_one_at_a_time_and_holding_costs_no_time(clock, monkeypatch):
    # On a busy machine any tool call may take long, and would rightly give up its place.
    monkeypatch.setattr("uni_agent.service.scheduling.policy.LONG_TOOL", float("inf"))
    config, policy = {"name": "command", "agent": {"clock": clock, "run_timeout": 4}}, Watched()
    with ScriptedModel(policy) as model:
        async with Service(config, base_url=model.base_url, cache_tokens=9000) as service:
            done = [rollout async for rollout in service.rollouts(rows(12))]
    assert policy.most == 1 and {rollout.record["stop_reason"] for rollout in done} == {"submitted"}
    assert done[-1].record["seconds"]["held"] > 4


@pytest.mark.parametrize("cache_tokens", [None, 0, 10**7])
async def test_with_no_known_cache_or_a_large_one_all_run_at_once(cache_tokens):
    asked = []

    async def policy(request):
        asked.append(request)
        while len(asked) < 12:
            await asyncio.sleep(0.01)
        return SUBMIT

    with ScriptedModel(policy) as model:
        async with Service({"name": "command"}, base_url=model.base_url, cache_tokens=cache_tokens) as service:
            assert [rollout.record["steps"] async for rollout in service.rollouts(rows(12))] == [1] * 12


async def test_a_later_epoch_and_a_resume_start_the_long_rows_first():
    started = []

    def policy(request):
        started.append(name := re.search(r"Task (\w+)", request.prompt)[1])
        return Turn(content="Done.", delay=1 if name == "t2" else 0)

    with ScriptedModel(policy) as model:
        options = {"base_url": model.base_url, "concurrency": 1}
        async with Service({"name": "command"}, **options) as service:
            for _ in range(2):
                assert len([rollout async for rollout in service.rollouts(rows(3))]) == 3
        for n in (1, 2):
            await asyncio.to_thread(uni_agent.run, rows(3), {"name": "command"}, n=n, run_id="r", **options)
    assert started[::3] == ["t0", "t2", "t0", "t2"]


async def test_siblings_share_a_replica_across_gateways_and_tokens_stay_exact():
    script = by_turn([call_text("qwen3_coder", "shell", command="touch done"), call_text("qwen3_coder", "submit")])
    async with ScriptedEngine(script) as first, ScriptedEngine(script) as second:
        options = {"engine_url": [first.url, second.url], "gateway_count": 2, "cache_tokens": 10**6}
        async with Service({"name": "command"}, model_path=checkpoint(), **options) as service:
            async with service.paused():  # so that no rollout ends before its siblings have been placed
                work = asyncio.gather(*(service.rollout(row) for row in rows(2, 0) for _ in range(3)))
                while sum(len(each.admitted) for each in replicas(service)) < 6:
                    await asyncio.sleep(0.01)
            done = await work
    seen = [
        {re.search(r"Task t\d", load_tokenizer().decode(each.prompt))[0] for each in engine.records}
        for engine in (first, second)
    ]
    assert sorted(map(sorted, seen)) == [["Task t0"], ["Task t1"]]
    for (trajectory,) in (rollout.trajectories for rollout in done):
        ids = trajectory["prompt_ids"] + trajectory["response_ids"]
        own = [
            each
            for each in first.records + second.records
            if each.prompt + each.sampled == ids[: len(each.prompt + each.sampled)]
        ]
        assert_exact(trajectory, sorted(own, key=lambda each: len(each.prompt)))


def replicas(service):
    endpoints = service._dispatcher._scheduler._endpoints.values()
    return [replica for endpoint in endpoints if endpoint.policy for replica in endpoint.policy.replicas]


def test_ray_workers_obey_the_scheduler_and_the_summary_shows_where_the_time_went(tmp_path):
    with offline() as network, ScriptedModel(policy := Watched()) as model:
        run = Workspace(tmp_path, rows(6), env=network.env).run("--workers", 2, "--cache-tokens", 9000, model=model)
    assert run.outcomes == ["resolved"] * 6 and policy.most < 6  # 1, unless tools are slow
    assert "output tokens/s" in run.out and re.search(r"time: \d\d% held, \d+% queued, \d+% model", run.out)
    assert json.loads((run.folder() / "record.json").read_text())["attempts"] == 1


class Relayed(Agent):
    """It reaches the model as a CLI does, and lets the test's `script` make the requests."""

    script = None

    async def run(self, episode):
        relay = Relay(episode.model)
        async with test_utils.RawTestServer(relay.handle) as server, aiohttp.ClientSession() as client:

            async def ask(system, text):
                messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
                url, headers = server.make_url("/v1/chat/completions"), {"x-api-key": relay.key}
                async with client.post(url, json={"messages": messages}, headers=headers) as answer:
                    assert answer.status == 200

            await type(self).script(ask, episode)
        return Stop.FINISHED


async def run_script(monkeypatch, script, **config):
    """One scheduled rollout, in which `script(service, ask, episode)` is the agent. The first reply calls a tool."""
    monkeypatch.setattr(Relayed, "script", lambda *given: script(service, *given))
    config = {"name": "command", **config, "agent": {"name": f"{__name__}:Relayed", **config.get("agent", {})}}
    turns = [Turn(shell="true")]
    with ScriptedModel(lambda _: turns.pop() if turns else Turn(content="Yes.")) as model:
        async with Service(config, base_url=model.base_url, cache_tokens=10**5) as service:
            record = (await service.rollout(command_row("a"))).record
    assert record["stop_reason"] == "finished", record


async def test_a_side_request_is_not_taken_for_the_rollouts_context(monkeypatch):
    sizes = []

    async def script(service, ask, _):
        (entry,) = replicas(service)[0].admitted.values()
        for request in [("main", "x" * 400), ("main", "x" * 20_000), ("side", "Is this safe?")]:
            await ask(*request)
            sizes.append((entry.tokens, entry.turns))

    await run_script(monkeypatch, script)
    assert sizes[0][0] < 5000 < sizes[1][0] and sizes[2] == sizes[1]


async def test_neither_a_hold_nor_a_pause_runs_out_the_clock_of_a_tool_that_asks_the_model(monkeypatch):
    async def script(service, ask, _):
        await ask("main", "Go.")
        (rollout_id,) = service.activity.running
        service._dispatcher.executor.decide(rollout_id, Decision(False, ""))
        async with service.paused():
            asking = asyncio.create_task(ask("side", "Is this safe?"))
            await asyncio.sleep(3.1)
            assert not asking.done()
        await asking

    await run_script(monkeypatch, script, agent={"run_timeout": 3})


async def test_a_held_turn_takes_no_place_at_an_endpoint_that_has_asked_for_fewer_requests(monkeypatch):
    async def script(service, ask, episode):
        executor, ((rollout_id, running),) = service._dispatcher.executor, service.activity.running.items()
        gate = executor.pool.gate(episode.model.endpoint)
        gate.throttle(0)  # as after a 429: one request at a time
        executor.decide(rollout_id, Decision(False, ""))
        asking = asyncio.create_task(ask("main", "Go."))
        while running.phase != "held":
            await asyncio.sleep(0.01)
        is_open = gate.is_open
        executor.decide(rollout_id, Decision(True, ""))
        await asking
        assert is_open

    await run_script(monkeypatch, script)


async def test_a_sandbox_lives_long_enough_for_the_longest_hold(monkeypatch):
    async def script(service, _, episode):
        (entry,) = replicas(service)[0].admitted.values()
        assert episode.sandbox.spec.lifetime == 4000 + entry.max_held == 5000

    await run_script(monkeypatch, script, sandbox={"runtime_timeout": 4000})


@contextlib.asynccontextmanager
async def metrics_server(answer):
    async with test_utils.RawTestServer(answer) as server, aiohttp.ClientSession() as client:
        yield str(server.make_url("")), client


VLLM_PAGE = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1.0\n'


@pytest.mark.parametrize(("without_key", "sent", "tokens"), [(200, 0, 1600), (404, 0, None), (401, 1, 1600)])
async def test_the_key_goes_to_the_metrics_page_only_if_it_is_asked_for(without_key, sent, tokens):
    keys = []

    async def answer(request):
        keys.append(key := request.headers.get("Authorization"))
        return web.Response(text=VLLM_PAGE, status=200 if key else without_key)

    async with metrics_server(answer) as (url, client):
        report = await read_cache(client, url, {"Authorization": "Bearer secret"})
    assert (report.tokens, keys.count("Bearer secret")) == (tokens, sent)


async def test_the_metrics_page_is_reached_as_the_api_is(monkeypatch):
    async def proxy(request):
        known = request.host == "engine.invalid" and request.headers.get("X-Team") == "ours"
        return web.Response(text=VLLM_PAGE, status=200 if known else 403)

    async with metrics_server(proxy) as (url, client):
        monkeypatch.setenv("http_proxy", url)
        api = Endpoint("http://engine.invalid/v1", extra_headers={"X-Team": "ours"})
        endpoint = ScheduledEndpoint(lambda: Endpoints(RunEndpoint()).servers(api), None, lambda _: None)
        endpoint.poll_if_due(client)
        await endpoint.polling
    assert [replica.capacity for replica in endpoint.policy.replicas] == [1600]


@pytest.mark.parametrize(
    ("names", "given", "expected"),
    [(["hung", "well"], None, [(1600, False), (1600, True)]), (["hung"], 900, [(900, False)])],
)
async def test_a_server_that_hangs_does_not_turn_scheduling_off(names, given, expected):
    over = asyncio.Event()

    async def answer(request):
        if "hung" in request.path:
            await over.wait()
        return web.Response(text=VLLM_PAGE)

    async with metrics_server(answer) as (url, client):
        servers = Servers(tuple(f"{url}/{name}" for name in names))
        endpoint = ScheduledEndpoint(lambda: asyncio.sleep(0, servers), given, lambda _: None)
        endpoint.poll_if_due(client)
        await endpoint.first_poll.wait()
        found = [(replica.capacity, replica.up) for replica in endpoint.policy.replicas]
        over.set()
        await endpoint.polling
    assert found == expected and all(replica.up for replica in endpoint.policy.replicas)
