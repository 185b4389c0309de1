"""A run's patches as the official SWE-bench harness reads them: one prediction for each instance."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from uni_agent.errors import BadInput
from uni_agent.files import replacing
from uni_agent.results import layout
from uni_agent.results.compare import some
from uni_agent.results.folder import open_inside
from uni_agent.results.journal import Run
from uni_agent.results.outputs import checked_output, inputs_of
from uni_agent.results.record import Outcome
from uni_agent.results.report import model_name

PENDING = "Left out, still pending"
ERROR = "Left out, ended in an error (resume the run to get them)"
NO_PATCH = f"Left out, no {layout.PATCH} can be read"
REPEATED = "Left out, a later row of the same instance"
EMPTY = "Written with an empty patch"
NOT_UTF8 = "Not UTF-8, which the format cannot hold. Written with U+FFFD for the bad bytes, so they may not apply"
STEERING = "Written whole, though graded here without the files that steer the tests, so the harness may disagree"


def write_predictions(log_dir: Path, run: Run, given: str, rollout_index: int = 0) -> list[str]:
    """Write one rollout of each task, chosen by its index and never by its outcome. Returns what to tell the user."""
    if not 0 <= rollout_index < run.n:
        raise BadInput(f"--rollout-index must be from 0 to {run.n - 1} for run '{run.run_id}'.")
    path = checked_output("--predictions", given, inputs_of(run))
    remarks: defaultdict[str, list[str]] = defaultdict(list)
    model, count = model_name(run) or run.run_id, 0
    as_list = path.suffix == ".json"  # the harness goes by the file's name
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            for count, (instance_id, patch) in enumerate(_patches(log_dir, run, rollout_index, remarks), 1):
                line = json.dumps({"instance_id": instance_id, "model_name_or_path": model, "model_patch": patch})
                before = ("[" if count == 1 else ",") if as_list else ""
                file.write(f"{before}{line}\n".encode())
            if not count:
                raise BadInput(
                    f"run '{run.run_id}' has no graded patch to write. Tasks such as swe_bench keep one, and "
                    f"`command` does not. {' '.join(_sentences(remarks))}"
                )
            file.write(b"]\n" if as_list else b"")
    except OSError as error:
        raise BadInput(f"--predictions {path}: {error.strerror}. Choose a file that can be written.") from None
    notes = [f"Wrote predictions for {count} of {len(run.rows)} tasks to {path}."]
    if run.n > 1:
        notes.append(
            f"The format holds one patch per task: these are rollout {rollout_index} of 0 to {run.n - 1}. "
            "--rollout-index picks another."
        )
    if path.suffix not in (".json", ".jsonl"):
        notes.append("The harness reads this file only if its name ends in .jsonl.")
    return notes + _sentences(remarks)


def _patches(log_dir: Path, run: Run, index: int, remarks: defaultdict[str, list[str]]) -> Iterator[tuple[str, str]]:
    seen = set()
    for row in run.rows:
        record = run.records.get((row.uid, index))
        if row.instance_id in seen:
            remarks[REPEATED].append(row.uid)
        elif not record or not record.has_verdict:
            remarks[ERROR if record and record.outcome is Outcome.ERROR else PENDING].append(row.uid)
        elif (patch := _read_patch(log_dir, record.log_id)) is None:
            remarks[NO_PATCH].append(row.uid)
        else:
            text = patch.decode(errors="replace")
            holds = {
                EMPTY: not patch,
                NOT_UTF8: text.encode() != patch,
                STEERING: "steering_files_left_out" in record.flags,
            }
            for remark in filter(holds.get, holds):
                remarks[remark].append(row.uid)
            yield row.instance_id, text
        seen.add(row.instance_id)


def _read_patch(log_dir: Path, log_id: str) -> bytes | None:
    try:
        with open_inside(log_dir, log_id, layout.PATCH) as file:
            return file.read()
    except OSError:
        return None


def _sentences(remarks: dict[str, list[str]]) -> list[str]:
    return [f"{remark}: {some(tasks)}." for remark, tasks in remarks.items()]
