"""Grade a run's saved patches again, as a new run with no model calls."""

from __future__ import annotations

import argparse

from uni_agent.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--log-dir", metavar="DIR", help="the folder of the old run, and of the new [UNI_AGENT_LOG_DIR]")
    add("--run-id", required=True, metavar="ID", help="the old run")
    add("--new-run-id", metavar="ID", help="names the new run; the same id resumes it")
    add("--data-path", metavar="FILE", help="rows; by default the old run's file")
    add("--task-config", metavar="FILE", help="by default the config that the old run stored")
    add("--set", action="append", metavar="KEY=VALUE", help="override a value, such as grading=official")
    add("--concurrency", metavar="N", help="most gradings at once (128) [GLOBAL_CONCURRENCY]")
    add("--workers", metavar="N", help="Ray actors [NUM_WORKERS]")
    add("--attempts", metavar="N", help="most tries for a grading that meets infrastructure faults (3)")
    add("--result-path", metavar="FILE", help="write the result JSON here")


def main(args: argparse.Namespace) -> int:
    from uni_agent.batch.regrade import RegradeBackend
    from uni_agent.cli.drive import drive

    given = flags.given(args)
    backend = RegradeBackend(given.pop("run_id"), given.pop("new_run_id"), given)
    return drive(backend, args.argv, id_flag="--new-run-id")
