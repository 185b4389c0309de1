"""Show what each rollout of a live run is doing, and for how long."""

from __future__ import annotations

import argparse
import json
from datetime import timedelta

from uni_agent.cli import text
from uni_agent.results import claim, journal, layout, report
from uni_agent.results.live import LiveFiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_log_dir(parser)
    parser.add_argument("--run-id", required=True, metavar="R", help="the run")
    parser.add_argument("--json", action="store_true", help="print {state, counts, running}")


def main(args: argparse.Namespace) -> int:
    log_dir = text.log_dir(args.log_dir, layout.check_run_id(args.run_id))
    live = claim.is_live(log_dir, args.run_id)
    running = LiveFiles(log_dir, args.run_id).read_status() if live else []
    running.sort(key=lambda each: -each["seconds"])
    run = report.headline(journal.read_run(log_dir, args.run_id), live)
    if args.json:
        print(json.dumps({"state": run["state"], "counts": run["counts"], "running": running}, indent=2))
        return 0
    counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in run["counts"].items())
    lines = [f"Run {args.run_id}: {run['state']}. {counts}" + (f", of which {len(running):,} are in flight" * live)]
    rows = [
        [each["instance_id"], each["phase"], each["rollout_index"], each["steps"]]
        + [timedelta(seconds=round(each[key])) for key in ("seconds", "total_seconds")]
        for each in running
    ]
    if rows:
        lines += [
            "",
            *text.table([["Instance", "Phase", "Rollout", "Steps", "In this phase", "In all"], *rows], left=2),
        ]
    text.show(lines)
    return 0
