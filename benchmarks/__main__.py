"""The four speed targets, beside mini-swe-agent and Inspect AI in the same run. Use an idle machine."""

import argparse
import os
import sys

from benchmarks import gateway, rollouts
from benchmarks.systems import INSPECT, MINI, UniAgent
from tests.support import qwen
from tests.support.parts import LOOPBACK_ONLY

ROWS = (
    ("One step, over one `bash -c` start", "step_ratio", "step_seconds", 1),
    ("Launch to first request, over a bare Python", "launch_ratio", "launch_seconds", 10),
    ("512 rollouts at once, over 10 s", "crowd_ratio", "crowd_seconds", 1.25),
    ("  peak memory of the runner, MB", "crowd_megabytes", None, 400),
    ("A gateway turn, over the engine alone", "turn_ratio", None, 1.5),
    ("  if the engine does not echo the prompt", "no_echo_turn_ratio", None, 1.5),
)


def cell(figures, key, seconds):
    if key not in figures:
        return ""
    value = f"{figures[key]:.0f}" if figures[key] >= 100 else f"{figures[key]:.2f}"
    return f"{value} ({figures[seconds] * 1000:,.1f} ms)" if seconds else value


def show(results):
    print(f"{'':46}{'target':>7}{'':8}" + "".join(f"{name:<24}" for name in results))
    for label, key, seconds, target in ROWS:
        verdict = "met" if results[UniAgent.name][key] <= target else "MISSED"
        cells = "".join(f"{cell(figures, key, seconds):<24}" for figures in results.values())
        print(f"{label:46}{target:>7} {verdict:7}{cells}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave out the other systems, which take ten minutes")
    parser.add_argument("--offline", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    others = [] if args.alone else [MINI, INSPECT]
    if not args.offline:  # fetch first, then go where the other systems can call no outside address
        qwen.checkpoint()
        for other in others:
            other.python()
        os.execv(LOOPBACK_ONLY[0], [*LOOPBACK_ONLY, sys.executable, "-m", "benchmarks", "--offline", *sys.argv[1:]])
    print("Measuring Uni-Agent", flush=True)
    results = {UniAgent.name: rollouts.measure() | gateway.measure(sessions=1)}
    for other in others:
        print(f"Measuring {other.name}", flush=True)
        results[other.name] = rollouts.measure(other, repeats=1, crowds=1)
    show(results)


main()
