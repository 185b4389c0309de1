"""The service through gateways and on Ray, and the programs that the docs show."""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.docs.test_docs import blocks
from tests.support.cluster import offline
from tests.support.engine import ScriptedEngine, assert_exact, by_turn
from tests.support.parts import ROOT
from tests.support.qwen import call_text, checkpoint
from tests.support.runs import SUBMIT, Workspace, command_row, replay, wait_for
from uni_agent import Service
from uni_agent.scripted import ScriptedModel, Turn

pytestmark = pytest.mark.slow


def run_python(arguments, model, folder, **env):
    env = {**os.environ, "PYTHONPATH": str(ROOT), "BASE_URL": model.base_url, "MODEL": "scripted", **env}
    done = subprocess.run(
        [sys.executable, *arguments], env=env, cwd=folder, capture_output=True, text=True, timeout=800
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_the_example_prints_the_rewards_and_tokens_of_eighty_rollouts(tmp_path):
    def policy(request):
        number = int(re.search(r"Write (\d+)", request.prompt)[1])
        return [Turn(shell=f"echo {2 * number} >out"), SUBMIT][request.turn]  # right for 0 and 2

    example = ROOT / "examples/service/rollouts.py"
    with ScriptedModel(policy) as model:
        lines = [line.split() for line in run_python([example], model, tmp_path)]
    assert len(example.read_text().splitlines()) <= 20
    assert sorted(line[:3] for line in lines) == [
        [f"square-{number}", str(index), str(float(number in (0, 2)))] for number in range(10) for index in range(8)
    ]
    assert all(int(line[3]) > int(line[4]) > 0 for line in lines)


def test_the_program_in_the_manual(tmp_path):
    with ScriptedModel(replay("touch hello")) as model:
        lines = run_python(["-c", blocks("service.md", "python")[0]], model, tmp_path)
    assert lines[0].startswith("resolved") and "Done." in lines[0] and len(lines) == 10


async def test_a_gateway_returns_exact_tokens():
    script = by_turn([call_text("qwen3_coder", "shell", command="touch done"), call_text("qwen3_coder", "submit")])
    async with (
        ScriptedEngine(script) as engine,
        Service({"name": "command"}, model_path=checkpoint(), engine_url=engine.url, log_dir="") as service,
    ):
        rollout = await service.rollout(command_row("a"), sampling={"temperature": 0.25})
    (trajectory,) = rollout.trajectories
    assert_exact(trajectory, engine.records)
    assert rollout.reward == 1 and {record.params["temperature"] for record in engine.records} == {0.25}
    assert rollout.record["usage"]["completion_tokens"] == sum(trajectory["response_mask"])
    assert [message["role"] for message in rollout.messages] == ["user", "assistant", "tool", "assistant"]


ON_RAY = """
    import asyncio, json, sys
    import uni_agent
    from tests.support.runs import command_row

    async def main():
        events, seen = [], {}
        count = lambda name: sum(name in (event.type, getattr(event, "phase", "")) for event in events)
        async with uni_agent.Service({"name": "command"}, workers=2, concurrency=4, on_event=events.append) as service:
            async with uni_agent.Service({"name": "command"}, workers=1) as other:
                seen["other"] = (await other.rollout(command_row("o"))).outcome
            calls = asyncio.gather(*(service.rollout(command_row(f"t{number}")) for number in range(4)))
            while count("model") < 4:
                await asyncio.sleep(0.01)
            async with service.paused():
                while count("model") - count("tools") < 4 or count("ready") < 4:
                    await asyncio.sleep(0.01)
                await asyncio.sleep(0.2)
                replies = count("replied")
                await asyncio.sleep(1.5)
                seen["replies while paused"] = count("replied") - replies
            seen["rollouts"] = [[each.outcome, len(each.messages), len(each.tools)] for each in await calls]
        print(json.dumps(seen | {"steps": count("step"), "ray": sys.modules["ray"].is_initialized()}))

    asyncio.run(main())
"""


def test_two_services_share_ray_and_a_pause_reaches_every_worker(tmp_path):
    turns = [Turn(shell="touch done", delay=0.5)] * 6
    with offline() as network, ScriptedModel(replay(*turns, SUBMIT)) as model:
        (line,) = run_python(["-c", textwrap.dedent(ON_RAY)], model, tmp_path, **network.env)
    expected = {"other": "resolved", "replies while paused": 0, "rollouts": [["resolved", 14, 3]] * 4}
    assert json.loads(line) == expected | {"steps": 28, "ray": False}


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_run_that_is_stopped_while_grading_resumes_from_the_saved_patch(tmp_path, stop):
    asked, outages, name = [], tmp_path / "outages", "tests.support.plugins:PatchTask"
    row = command_row("a", task={"name": name}, expected="42", outages=str(outages))
    space = Workspace(tmp_path, [row], {"name": name})
    outages.write_text("x" * 1000)  # the grading fails, and is tried again, until the run is stopped
    with ScriptedModel(lambda request: asked.append(1) or replay("echo 42 >/testbed/answer")(request)) as model:
        driver = space.start("--run-id", "r", "--attempts", 1000, model=model)
        wait_for(lambda: len(outages.read_text()) in range(1, 1000))
        getattr(driver, stop)()
        space.finish(driver)
        outages.write_text("")
        resumed = space.run("--run-id", "r", model=model)
    (record,) = resumed.result["rollouts"]
    assert (record["outcome"], record["steps"], len(asked)) == ("resolved", 2, 2)
    assert record["usage"]["completion_tokens"] == record["completion_tokens"] > 0
