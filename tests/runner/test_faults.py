"""The failure table, and what a run does as a whole."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.parts import ROOT, UNI_AGENT
from tests.support.runs import Workspace, command_row, processes_naming, replay, wait_for
from uni_agent.model.gate import Gate
from uni_agent.scripted import ScriptedModel, Turn

pytestmark = pytest.mark.slow

SOLVE = replay("touch done")
IMPATIENT = {"name": "command", "agent": {"model": {"max_retries": 0}}}
PATCH_TASK = "tests.support.plugins:PatchTask"


def rows(count):
    return [command_row(f"t{number}") for number in range(count)]


def test_each_fault_has_its_rule(tmp_path):
    """One request that the endpoint cannot serve is no outage, and touches no other rollout."""
    faults = {
        "t1": Turn(status=500),
        "t2": Turn(status=400),
        "t3": Turn(hang_up=True),
        "t4": Turn(status=429, retry_after="0"),
    }
    asked = Counter()

    def policy(request):
        name = request.prompt[5:-1]
        asked[name, request.turn] += 1
        failing = request.turn == 1 and (name in ("t1", "t2") or asked[name, 1] == 1)
        return faults[name] if failing and name in faults else SOLVE(request)

    missing = command_row("t5", task={"sandbox": {"image": "absent"}})
    with ScriptedModel(policy) as model:
        done = Workspace(tmp_path, [*rows(5), missing], IMPATIENT).run(model=model)
    assert [(each["outcome"], each["attempts"], each["error_kind"]) for each in done.result["rollouts"]] == [
        ("resolved", 1, None),
        ("error", 3, "model_server"),
        ("error", 1, "model_request"),
        ("resolved", 2, None),
        ("resolved", 2, None),
        ("error", 1, "image_missing"),
    ]
    assert done.status == 1 and done.result["resolve_rate"] == 0.5 and done.result["resolve_rate_graded"] == 1
    assert "HTTP 429" in (done.folder(4) / "attempts/1/task.log").read_text()
    assert len(done.trajectory(1)["steps"]) == 2


def test_a_killed_sandbox_costs_an_attempt(tmp_path):
    space, killed = Workspace(tmp_path), []

    def policy(request):
        if request.turn == 1 and not killed:
            killed.extend(processes_naming(str(space.sandboxes)))
            os.kill(killed[0], signal.SIGKILL)
        return replay("touch done", "true")(request)

    with ScriptedModel(policy) as model:
        done = space.run(model=model)
    assert (done.outcomes, done.result["rollouts"][0]["attempts"]) == (["resolved"], 2)
    assert json.loads((done.folder() / "attempts/1/record.json").read_text())["error_kind"] == "sandbox_died"


def patch_space(tmp_path, outages):
    (tmp_path / "outages").write_text("x" * outages)
    row = command_row("a", task={"name": PATCH_TASK}, outages=str(tmp_path / "outages"), expected="42")
    return Workspace(tmp_path, [row], {"name": PATCH_TASK})


def test_the_patch_is_saved_after_a_model_error(tmp_path):
    with ScriptedModel(replay("echo 42 >answer", Turn(status=403))) as model:
        done = patch_space(tmp_path, 0).run(model=model)
    assert done.outcomes == ["error"] and (done.folder() / "patch.diff").read_text() == "42\n"


def test_failed_grading_never_gives_the_agent_another_go(tmp_path):
    space, requests = patch_space(tmp_path, 3), []
    with ScriptedModel(lambda request: requests.append(1) or replay("echo 42 >answer")(request)) as model:
        first = space.run("--run-id", "r", "--attempts", 2, model=model)
        second = space.run("--run-id", "r", "--attempts", 2, model=model)
    assert first.result["rollouts"][0]["error_kind"] == "grading_failed"
    assert second.outcomes == ["resolved"] and second.result["rollouts"][0]["flags"] == ["grading_retried"]
    assert len(requests) == second.result["rollouts"][0]["steps"] == 2


def test_regrade_is_a_new_run_with_no_model(tmp_path):
    space = patch_space(tmp_path, 0)
    with ScriptedModel(replay("echo 41 >answer")) as model:
        assert space.run("--run-id", "old", model=model).outcomes == ["wrong_answer"]
    space.data.write_text(space.data.read_text().replace('"42"', '"41"'))
    regrade = [*UNI_AGENT, "regrade"]
    done = space.run("--run-id", "old", "--new-run-id", "new", command=regrade)
    assert (done.status, done.outcomes, done.result["run_id"]) == (0, ["resolved"], "new")
    assert done.result["served_model_name"] == "scripted" and done.result["manifest"]["regraded_from"] == "old"
    assert (done.folder() / "patch.diff").read_text() == "41\n" and len(done.trajectory()["steps"]) == 3
    assert space.run("--run-id", "old", "--new-run-id", "old", command=regrade).status == 2

    space.config.unlink()  # the stored config serves, also when the result replaces an earlier one
    space.result.write_text("{}")
    flags = ["--log-dir", space.log_dir, "--run-id", "old", "--result-path", space.result, "--set", "grading=official"]
    subprocess.run([*regrade, *flags], env=space.env, cwd=ROOT, check=True)
    result = json.loads(space.result.read_text())
    assert (result["scores"], result["task_config"]) == ([1], str(space.config))
    assert result["manifest"]["resolved"][PATCH_TASK]["grading"] == "official"


@pytest.mark.parametrize(("status", "fix"), [(401, "--api-key"), (404, "--model")])
def test_a_permanent_reason_stops_the_run_early(tmp_path, status, fix):
    space = Workspace(tmp_path, rows(60))
    with ScriptedModel(lambda request: Turn(status=status, content="bad key sk-123456789")) as model:
        done = space.run("--concurrency", 2, "--api-key", "sk-123456789", model=model)
    assert done.status == 1 and fix in done.result["stopped"] and "--run-id" in done.err
    assert not done.result["complete"] and done.result["counts"]["pending"] > 40
    assert "sk-123456789" not in done.err + done.out + json.dumps(done.result)


def test_a_wrong_url_stops_the_run_early(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        model = SimpleNamespace(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1")
        done = Workspace(tmp_path, rows(60), IMPATIENT).run("--concurrency", 5, model=model)
    assert done.status == 1 and "--base-url" in done.result["stopped"] and done.result["counts"]["pending"] > 40


def start_then_lose_the_endpoint(space, *flags):
    def policy(request):
        return SOLVE(request) if request.prompt in ("Task t0.", "Task t1.") else Turn(delay=999)

    with ScriptedModel(policy) as model:
        process = space.start("--concurrency", 2, "--run-id", "r", *flags, model=model)
        wait_for(lambda: len(list(space.log_dir.glob("*/trajectory.json"))) == 4)
    return process, model


def test_an_outage_holds_the_run_back_and_spends_no_attempt(tmp_path):
    space = Workspace(tmp_path, rows(8), IMPATIENT)
    process, model = start_then_lose_the_endpoint(space, "--set", "agent.run_timeout=4")
    time.sleep(5)
    assert len(list(space.log_dir.glob("*/task.log"))) == 4
    with ScriptedModel(SOLVE, port=model.port):
        done = space.finish(process)
    assert {(each["outcome"], each["attempts"]) for each in done.result["rollouts"]} == {("resolved", 1)}
    assert "the endpoint is down" in done.err


def test_an_outage_past_its_deadline_stops_the_run_ready_to_resume(tmp_path):
    space = Workspace(tmp_path, rows(8), IMPATIENT)
    done = space.finish(start_then_lose_the_endpoint(space, "--outage-timeout", 1)[0])
    assert done.status == 1 and "went away" in done.result["stopped"]
    assert Counter(done.outcomes) == {"resolved": 2, "pending": 6}
    with ScriptedModel(SOLVE) as model:
        assert space.run("--run-id", "r", model=model).outcomes == ["resolved"] * 8


async def test_after_a_429_nobody_sends_and_then_fewer_at_once():
    gate = Gate("endpoint", 60)
    for _ in range(9):
        await gate.enter()
    gate.throttle(0.1)
    for _ in range(9):
        gate.leave()
    waiting = [asyncio.create_task(gate.enter()) for _ in range(10)]
    await asyncio.sleep(0)
    assert not any(task.done() for task in waiting)
    while sum(task.done() for task in waiting) < 7:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    assert sum(task.done() for task in waiting) == 7
    for _ in range(2):
        gate.succeeded()
        gate.leave()
    await asyncio.wait_for(asyncio.gather(*waiting), 60)
