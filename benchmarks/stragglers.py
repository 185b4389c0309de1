"""A run on Ray in which every eighth rollout is 16 times slower, against a perfect queue. The aim is 1.25 at most.

    python benchmarks/stragglers.py

A rollout is a real local sandbox and one reply of the scripted model, whose delay is the rollout's length. The perfect
queue starts them in the same order and costs nothing. `ratio` counts the whole command, with Ray's start and end.
It needs root, for a network namespace in which Ray can reach nothing outside.
"""

import contextlib
import heapq
import json
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.cluster import offline
from tests.support.runs import Workspace, command_row
from uni_agent.scripted import ScriptedModel, Turn

ROLLOUTS, CONCURRENCY, WORKERS, SHORT = 128, 16, 4, 2.0
LENGTHS = [SHORT * (16 if number % 8 == 7 else 1) for number in range(ROLLOUTS)]


def perfect_queue() -> float:
    free_at = [0.0] * CONCURRENCY
    for length in LENGTHS:
        heapq.heapreplace(free_at, free_at[0] + length)
    return max(free_at)


def measure() -> dict:
    def reply(request):
        return Turn(content="Done.", delay=LENGTHS[int(re.search(r"Task t(\d+)", request.prompt)[1])])

    rows = [command_row(f"t{number}", verify="true") for number in range(ROLLOUTS)]
    with offline() as network, tempfile.TemporaryDirectory() as folder, ScriptedModel(reply) as model:
        space = Workspace(folder, rows, {"name": "command", "agent": {"name": "react"}}, network.env)
        started = time.monotonic()
        with contextlib.redirect_stdout(sys.stderr):
            run = space.run("--workers", WORKERS, "--concurrency", CONCURRENCY, model=model)
        command = time.monotonic() - started
        assert run.outcomes == ["resolved"] * ROLLOUTS
        entries = map(json.loads, next(space.log_dir.glob("*.journal.jsonl")).read_text().splitlines())
        times = {entry["type"]: entry.get("time") for entry in entries}
    rollouts, perfect = times["stop"] - times["start"], perfect_queue()
    return {
        "perfect_queue_seconds": perfect,
        "command_seconds": round(command, 1),
        "rollouts_seconds": round(rollouts, 1),
        "ratio": round(command / perfect, 3),
        "ratio_of_rollouts_alone": round(rollouts / perfect, 3),
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
