"""200 rollouts on a Ray that the run starts itself, while all that can fail does."""

import json
import random
import re
from collections import Counter

import pytest

from tests.support.cluster import alive, descendants, kill, offline, workers_below
from tests.support.runs import SUBMIT, Workspace, command_row, wait_for
from uni_agent.scripted import ScriptedModel, Turn

pytestmark = pytest.mark.slow

FAULTS = {
    "429": Turn(status=429, retry_after="0.05"),
    "500": Turn(status=500),
    "dropped": Turn(hang_up=True),
}


def calm(request):
    """Every third task is left undone."""
    number = int(re.search(r"Task t(\d+)", request.prompt)[1])
    return [Turn(shell="touch done" if number % 3 else "true"), SUBMIT][request.turn]


class Stormy:
    def __init__(self):
        self.random, self.injected = random.Random(3), Counter()

    def __call__(self, request):
        if "Task" not in request.prompt:
            return Turn(content="pong")
        if self.random.random() < 0.15:
            self.injected[name := self.random.choice(list(FAULTS))] += 1
            return FAULTS[name]
        return calm(request).model_copy(update={"delay": 0.2})


def recorded(space):
    path = space.log_dir / "chaos.journal.jsonl"
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    entries = [json.loads(line) for line in lines if line.endswith(b"\n")]
    return [entry for entry in entries if entry["type"] == "record"]


def logs_with(space, text):
    return [path for path in space.log_dir.glob("chaos@*/**/task.log") if text in path.read_text()]


def verdicts(run):
    return [(each["instance_id"], each["rollout_index"], each["outcome"], each["reward"]) for each in run["rollouts"]]


def test_chaos_ends_with_the_verdicts_of_a_calm_run(tmp_path):
    with offline() as network, ScriptedModel(calm) as model:
        rows = [command_row(f"t{number}") for number in range(100)]
        space = Workspace(tmp_path, rows, {"name": "command", "agent": {"name": "react"}}, network.env)
        expected = space.run("--n", 2, "--concurrency", 16, "--run-id", "calm", model=model)
        assert expected.result["counts"] == {"resolved": 132, "wrong_answer": 68, "timeout": 0, "error": 0}

        storm = model.policy = Stormy()
        flags = ["--n", 2, "--concurrency", 16, "--run-id", "chaos", "--workers", 2, "--attempts", 6]

        def reach(count):
            wait_for(lambda: len(recorded(space)) >= count or driver.poll() is not None, 600)
            assert driver.poll() is None, driver.communicate()

        def kill_driver():
            below = descendants(driver.pid)
            assert not any("dashboard/dashboard.py" in command for command in below.values())
            driver.kill()
            driver.communicate()
            wait_for(lambda: not any(map(alive, below)))

        driver = space.start(*flags, model=model)
        try:
            for count in (10, 20, 30):
                reach(count)
                kill(*[pid for pid, command in descendants(driver.pid).items() if "bwrap" in command][:6])
            reach(50)
            kill_driver()
            driver = space.start(*flags, model=model)
            reach(80)
            kill(workers_below(driver.pid)[0])
            reach(140)
            kill_driver()
            driver = space.start(*flags, model=model)
            run = space.finish(driver)
        finally:
            driver.kill()

    assert run.status == 0
    assert verdicts(run.result) == verdicts(expected.result)
    times = Counter((each["uid"], each["rollout_index"]) for each in recorded(space) if each["outcome"] != "error")
    assert len(times) == 200 and set(times.values()) == {1}
    assert set(storm.injected) == set(FAULTS)
    assert logs_with(space, "[error sandbox_") and logs_with(space, "[error worker_died]")
    wait_for(lambda: not list(space.sandboxes.iterdir()))
