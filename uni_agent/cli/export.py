"""Write a run's rollouts as fine-tuning data: their conversations, or their exact tokens."""

from __future__ import annotations

import argparse

from uni_agent.cli import text
from uni_agent.results import journal, outputs, tables
from uni_agent.results.export import Export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_log_dir(parser)
    add = parser.add_argument
    add("--run-id", required=True, metavar="R", help="the run to export")
    add("--format", required=True, choices=["messages", "tokens"], help="what to write; tokens need a gateway run")
    add(
        "--outcome",
        action="append",
        choices=["resolved", "wrong_answer", "timeout"],
        help="export only rollouts with this outcome; may be repeated",
    )
    add("--include-flagged", action="store_true", help="keep the rollouts that are flagged for a shortcut")
    add("--output", required=True, metavar="FILE", help="the .parquet or .jsonl file to write")


def main(args: argparse.Namespace) -> int:
    log_dir = text.log_dir(args.log_dir, args.run_id)
    run = journal.read_evaluation(log_dir, args.run_id)
    output = tables.output_path(args.output, outputs.inputs_of(run))
    export = Export(log_dir, run, args.outcome or (), args.include_flagged)
    export.write(args.format, output)
    what = "rollouts" if args.format == "messages" else "trajectories"
    remarks = [f"{count:,} rollouts {remark}." for remark, count in export.remarks.items()]
    text.show([f"Wrote {export.written:,} {what} to {output}.", *remarks])
    return 0
