"""Grade a run's saved patches again, as a new run with no model calls."""

from __future__ import annotations

import argparse

from uni_agent.batch.options import RunOptions
from uni_agent.batch.regrade import RegradeJob
from uni_agent.cli import flags
from uni_agent.cli.drive import drive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--log-dir", metavar="DIR", help="the folder of the old run, and of the new [env: UNI_AGENT_LOG_DIR]")
    add("--run-id", required=True, metavar="ID", help="the old run")
    add("--new-run-id", metavar="ID", help="the new run's name; the same id resumes it")
    add("--data-path", metavar="FILE", help="the rows (default: the old run's file)")
    add("--task-config", metavar="FILE", help="the task config (default: the one that the old run stored)")
    flags.add_flags(parser, RunOptions, only=("set", "concurrency", "workers", "attempts", "result_path"))


def main(args: argparse.Namespace) -> int:
    given = flags.given(args)
    job = RegradeJob(given.pop("run_id"), given.pop("new_run_id"), given)
    return drive(job, args.argv, id_flag="--new-run-id")
