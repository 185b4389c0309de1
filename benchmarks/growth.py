"""Each kind of work at its usual size and at ten times that."""

import contextlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet

from benchmarks.systems import UniAgent, timed
from tests.support.runs import command_row
from uni_agent.results import layout
from uni_agent.results.journal import Journal, read_run
from uni_agent.results.record import Outcome

OURS = UniAgent()


def many_rows(folder, count):
    """Rows of 10 kB with `--n 8`. Start a run, fill its journal up to the last eight rollouts, resume, and report."""
    rows = [command_row(f"t{number}", verify="true", padding=os.urandom(5000).hex()) for number in range(count)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    figures, flags = {}, ("--n", 8, "--run-id", "r", "--concurrency", 8)
    with OURS.model(1) as model:

        def stop_at_first_request(process):
            model.on_turn = lambda _: process.terminate()

        start = timed(OURS.command_for_rows(folder, model.base_url, *flags), model, stop_at_first_request, (130,))
    figures["start_seconds"] = model.asked_at[0] - start.started
    fill_journal(folder / "logs")
    with OURS.model(1) as model:
        resume = timed(OURS.command_for_rows(folder, model.base_url, *flags), model)
    report = timed([sys.executable, "-m", "uni_agent", "report", "--log-dir", folder / "logs", "--run-id", "r"])
    return figures | {
        "resume_seconds": resume.seconds,
        "resume_megabytes": resume.megabytes,
        "report_seconds": report.seconds,
        "report_megabytes": report.megabytes,
    }


def fill_journal(log_dir):
    so_far = read_run(log_dir, "r")
    with contextlib.closing(Journal(so_far, layout.journal_path(log_dir, "r"))) as journal:
        for record in list(so_far.rollouts())[:-8]:
            record.outcome, record.reward, record.attempts, record.stop_reason = Outcome.RESOLVED, 1.0, 1, "submitted"
            record.seconds = dict.fromkeys(("sandbox_start", "setup", "model", "tools", "grading", "total"), 1.5)
            journal.append({"type": "record", **record.to_json()})


def long_rollout(folder, steps):
    """All that the runner writes from the second step to the last, less its requests, which hold the history."""
    written = []
    with OURS.model(steps) as model:

        def watch(process):
            counters = Path(f"/proc/{process.pid}/io")

            def note(turn):
                if turn in (2, steps):
                    written.append(int(re.search(r"wchar: (\d+)", counters.read_text())[1]) - model.request_bytes)

            model.on_turn = note

        timed(OURS.command(folder, 1, model.base_url), model, watch)
    return {
        "bytes_per_step": (written[1] - written[0]) / (steps - 2),
        "milliseconds_per_step": (model.asked_at[-1] - model.asked_at[1]) / (steps - 2) * 1000,
    }


def all_at_once(folder, count):
    """The model answers nobody until all have asked. A single failed or retried rollout fails the benchmark."""
    before, taken = available_megabytes(), []

    def note(requests):
        if requests == 2 * count:
            taken.append(before - available_megabytes())

    measured = OURS.run(folder, count, 3, on_request=note, delay=5, hold_for=count)
    return {"seconds": measured.seconds, "megabytes": measured.megabytes, "whole_machine_megabytes": taken[0]}


def available_megabytes():
    return int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024 / 1e6


def measure():
    figures = {}
    for trial, sizes in ((many_rows, (500, 5000)), (long_rollout, (200, 2000)), (all_at_once, (205, 2048))):
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                figures[f"{trial.__name__} {size}"] = trial(Path(folder), size)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
