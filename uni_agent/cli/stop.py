"""End the rollouts in flight of some rows, as errors of the kind `stopped`. The run goes on."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

from uni_agent.cli import flags, text
from uni_agent.errors import BadInput, choices
from uni_agent.results import claim, journal, layout
from uni_agent.results.live import LiveFiles

ANSWER_TIMEOUT = 60
STATUS_TIMEOUT = 3  # in which a rollout that has only just started appears in the status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_log_dir(parser)
    parser.add_argument("--run-id", required=True, metavar="R", help="the live run")
    parser.add_argument(
        "--instance-ids",
        required=True,
        nargs="+",
        action="extend",
        metavar="ID",
        help="the rows to stop, separated by spaces or commas",
    )


def main(args: argparse.Namespace) -> int:
    log_dir, names = text.log_dir(args.log_dir, layout.check_run_id(args.run_id)), flags.given(args)["instance_ids"]
    planned = {row.instance_id for row in journal.read_evaluation(log_dir, args.run_id).rows}
    if not claim.is_live(log_dir, args.run_id):
        raise BadInput(f"run '{args.run_id}' is not running, so there is nothing to stop.")
    for name in set(names) - planned:
        fix = choices(name, planned).partition("Known")[0] + "`uni-agent status` lists the rows in flight."
        raise BadInput(f"--instance-ids: run '{args.run_id}' has no row '{name}'. {fix}")
    files = LiveFiles(log_dir, args.run_id)
    _wait(lambda: set(names) <= _in_flight(files), STATUS_TIMEOUT)
    if not (running := sorted(set(names) & _in_flight(files))):
        raise BadInput("none of these rows has a rollout in flight. `uni-agent status` lists those that do.")
    try:
        request = files.request_stop(running)
    except OSError as error:
        raise BadInput(
            f"cannot write to {log_dir}: {error.strerror}. Stop rollouts as the user who runs them."
        ) from None
    if not _wait(lambda: not request.exists(), ANSWER_TIMEOUT):
        text.show([f"The run has not read the request within {ANSWER_TIMEOUT} s. It will act on it when it does."])
        return 1
    text.show(
        f"{name}: {'stopped' if name in running else 'has no rollout in flight'}" for name in dict.fromkeys(names)
    )
    return 0


def _in_flight(files: LiveFiles) -> set[str]:
    return {each["instance_id"] for each in files.read_status()}


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return met
