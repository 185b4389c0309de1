"""Scheduling in a real service: holding a rollout changes when it runs, and nothing else."""

import asyncio
import json
import re

import pytest

import uni_agent
from tests.support.cluster import offline
from tests.support.engine import ScriptedEngine, assert_exact, by_turn
from tests.support.qwen import call_text, checkpoint, load_tokenizer
from tests.support.runs import SUBMIT, Workspace, command_row, replay
from uni_agent import Service
from uni_agent.scripted import ScriptedModel, Turn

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
async def test_a_small_cache_admits_one_at_a_time_and_holding_costs_no_time(clock):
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_ray_workers_obey_the_scheduler_and_the_summary_shows_where_the_time_went(tmp_path):
    with offline() as network, ScriptedModel(policy := Watched()) as model:
        run = Workspace(tmp_path, rows(6), env=network.env).run("--workers", 2, "--cache-tokens", 9000, model=model)
    assert run.outcomes == ["resolved"] * 6 and policy.most == 1
    assert "output tokens/s" in run.out and re.search(r"time: \d\d% held, \d+% queued, \d+% model", run.out)
    assert json.loads((run.folder() / "record.json").read_text())["attempts"] == 1
