"""Keep the rows whose resolve rate in some runs lies in a range, such as those that a model solves only sometimes."""

from __future__ import annotations

import argparse

from uni_agent.batch.select import Selection
from uni_agent.cli import text
from uni_agent.errors import BadInput
from uni_agent.results import journal, outputs, tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_log_dir(parser)
    add = parser.add_argument
    add("--run-id", required=True, nargs="+", action="extend", metavar="R", help="the runs, whose verdicts are pooled")
    add(
        "--min-rate",
        type=float,
        default=0,
        metavar="X",
        help="keep rows with at least this resolve rate (default: 0)",
    )
    add("--max-rate", type=float, default=1, metavar="Y", help="keep rows with at most this rate (default: 1)")
    add("--data-path", action="append", default=[], metavar="FILE", help="a run's rows, if their file has moved")
    add("--output", required=True, metavar="FILE", help="the .parquet or .jsonl file to write the rows to")


def main(args: argparse.Namespace) -> int:
    if not 0 <= args.min_rate <= args.max_rate <= 1:
        raise BadInput("--min-rate and --max-rate are shares from 0 to 1, such as 0.125, and the first is the smaller.")
    names = dict.fromkeys(name for word in args.run_id for name in word.split(","))
    runs = [journal.read_evaluation(text.log_dir(args.log_dir, name), name) for name in names]
    output = tables.output_path(args.output, [*outputs.inputs_of(*runs), *(("data file", p) for p in args.data_path)])
    selection = Selection(runs, args.min_rate, args.max_rate, args.data_path)
    selection.write(output)
    text.show(
        [
            f"Wrote {len(selection.uids):,} of {selection.planned:,} rows to {output}.",
            f"Left out: {selection.below:,} below --min-rate, {selection.above:,} above --max-rate, and "
            f"{selection.without_verdict:,} with no verdict.",
        ]
    )
    if selection.pending:
        text.show(
            [
                f"Note: {selection.pending:,} rollouts are still pending, so rates may change. Let the runs finish, or "
                "resume them, and select again."
            ]
        )
    return 0
