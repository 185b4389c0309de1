"""A training run for `report` and the viewer: its figures by step, and any one step as a run of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from uni_agent.errors import BadInput
from uni_agent.results import layout, report
from uni_agent.results.journal import PlannedRow, Run
from uni_agent.results.record import FORMAT_VERSION, Record
from uni_agent.results.training import row_name, step_name


def training_figures(run: Run, live: bool) -> dict[str, Any]:
    assert run.training
    return {"format_version": FORMAT_VERSION, **report.headline(run, live), "by_step": run.training.by_step()}


def groups_in(journal: BinaryIO, place: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each `group` entry from this byte on, after its place in the file."""
    journal.seek(place)
    for line in journal:
        try:
            if (entry := orjson.loads(line))["type"] == "group":
                yield place, entry
        except orjson.JSONDecodeError:
            pass  # what a kill or a full disk left of a line
        place += len(line)


def read_step(log_dir: Path, run: Run, name: str) -> Run:
    """`name` is such as "train-step7". It is the id of the run that is returned, as it begins its folders' names."""
    steps = run.training.steps if run.training else {}
    step = next((each for (number, part), each in steps.items() if step_name(part, number) == name), None)
    if not step:
        hint = "Its report names them, such as train-step1." if run.training else "It is not a training run."
        raise BadInput(f"run '{run.run_id}' has no step {name[:100]!r}. {hint}")
    found = Run(name, about=run.about, read_up_to=step.last)
    with open(layout.journal_path(log_dir, run.run_id), "rb") as journal:
        for place, entry in groups_in(journal, step.first):
            if place > step.last:
                break
            if step_name(entry["partition"], entry["step"]) == name:
                _add(found, [Record.from_json(each) for each in entry["records"]])
    return found


def _add(run: Run, records: list[Record]) -> None:
    uid = row_name(records[0].instance_id, records[0].uid)
    run.rows.append(PlannedRow(uid, records[0].instance_id, records[0].repo))
    run.n = max(run.n, len(records))
    for record in records:
        run.records[uid, record.rollout_index] = dataclasses.replace(record, uid=uid)
        if record.finished_at:
            began = record.finished_at - record.seconds.get("total", 0)
            run.started_at = min(run.started_at or began, began)
            run.launches = [(run.started_at, max([record.finished_at, *(end for _, end in run.launches)]))]
