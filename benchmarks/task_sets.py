"""`oracle` and `nop` on every instance of the training sets that we can build an image for, through the commands."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from tests.support.parts import task_set_images
from tests.support.runs import Workspace
from tests.task_sets.kit import FAMILIES, published, read, task_set
from tests.task_sets.r2e import r2e_images

EXPECTED = {"oracle": "resolved", "nop": "wrong_answer"}


def check(family, folder, grading):
    """Print each rollout's outcome, and return the number of unexpected ones."""
    built = r2e_images() if family == "r2e_gym" else task_set_images(family)
    records = read(built / f"{family}.jsonl")
    if family == "swe_smith":  # an image serves every bug of its repository
        repos = {record["repo"] for record in records}
        records = [record for record in published(family) if record["repo"] in repos]
    source = folder / "source.json"
    source.write_text(json.dumps(records))
    assert task_set(family).main(["--local-save-dir", str(folder), "--dataset", str(source)]) == 0
    space = Workspace(
        folder, config={"name": family, "grading": grading}, env={"UNI_AGENT_IMAGES": str(built / "images")}
    )
    space.data = folder / task_set(family).file_name
    unexpected = 0
    for agent, expected in EXPECTED.items():
        for rollout in space.run("--set", f"agent.name={agent}", "--concurrency", 2).result["rollouts"]:
            unexpected += rollout["outcome"] != expected
            print(f"=> {family} {agent} {rollout['instance_id']}: {rollout['outcome']} {' '.join(rollout['flags'])}")
    return unexpected


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.task_sets", description=__doc__)
    parser.add_argument("--grading", choices=["strict", "official"], default="strict")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    args, started, unexpected = parser.parse_args(), time.monotonic(), 0
    for family in args.families:
        with tempfile.TemporaryDirectory() as folder:
            unexpected += check(family, Path(folder), args.grading)
    print(f"{unexpected} unexpected outcomes, in {time.monotonic() - started:.0f} s")
    return int(unexpected > 0)


if __name__ == "__main__":
    sys.exit(main())
