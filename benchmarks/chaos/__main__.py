"""Rollouts with known verdicts, under a seeded mix of faults and of agents that misbehave. No verdict may change."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.chaos.trial import Trial


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--rollouts", type=int, default=500, help="48 at least")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--keep", type=Path, help="a new folder for the rows and the logs")
    args = parser.parse_args()
    if args.rollouts < 48:
        parser.error("--rollouts must be 48 at least, so that every fault occurs")
    if args.keep and args.keep.exists():
        parser.error(f"--keep: {args.keep} exists. Name a new folder")
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial((args.keep or Path(folder)).absolute(), args.rollouts, args.seed, args.concurrency)
    print(trial.summary())
    print("\n".join(failures := trial.failures()) or "Passed.")
    sys.exit(bool(failures))


main()
