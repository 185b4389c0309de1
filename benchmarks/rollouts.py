"""A step, a launch, and 512 rollouts at once: for Uni-Agent in real `local` sandboxes, with logs and journal on."""

import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.systems import UniAgent

STEPS = 100
BARE_PYTHON = [sys.executable, "-c", "import asyncio, json, ssl, logging, argparse"]


def seconds_for(command, repeats):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def run(system, *args, **settings):
    with tempfile.TemporaryDirectory() as folder:
        return system.run(folder, *args, **settings)


def step(system):
    """The mean time from one request to the next, past the first step, which starts the shell."""
    asked = run(system, 1, STEPS + 2).model.asked_at
    seconds = (asked[-1] - asked[1]) / STEPS
    return seconds, seconds / seconds_for(["bash", "-c", "echo hi"], 200)


def launch(system):
    measured = run(system, 1, 1)
    seconds = measured.model.asked_at[0] - measured.started
    return seconds, seconds / seconds_for(BARE_PYTHON, 5)


def crowd(system):
    """From launch to exit."""
    measured = run(system, 512, 10, delay=1)
    return measured.seconds, measured.seconds / 10, measured.megabytes


def measure(system=None, repeats=5, crowds=3):
    """Medians, after one run that fills the caches."""
    system = system or UniAgent()
    run(system, 1, 2)
    figures = {}
    for names, trial, count in (
        (("step_seconds", "step_ratio"), step, repeats),
        (("launch_seconds", "launch_ratio"), launch, repeats),
        (("crowd_seconds", "crowd_ratio", "crowd_megabytes"), crowd, crowds),
    ):
        columns = zip(*(trial(system) for _ in range(count)), strict=True)
        figures |= dict(zip(names, map(statistics.median, columns), strict=False))
    return figures


if __name__ == "__main__":
    print(measure())
