"""Checks a file that a user has named for a command to write, so that it never replaces what a run is made of."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from uni_agent.errors import BadInput
from uni_agent.files import user_path
from uni_agent.results import layout
from uni_agent.results.journal import Run

Input = tuple[str, str | None]  # what a file is, such as "data file", and its path


def inputs_of(*runs: Run) -> Iterator[Input]:
    for run in runs:
        manifest = run.about.get("manifest") or {}
        yield "data file", manifest.get("data_file")
        yield "predictions file", manifest.get("predictions_file")
        yield "task config", run.about.get("task_config")


def checked_output(flag: str, given: str, inputs: Iterable[Input]) -> Path:
    path = user_path(given)
    if os.path.isdir(path):
        raise BadInput(f"{flag} {path} cannot be written, as it is a folder. Name a file.")
    if file := next(filter(os.path.isfile, path.parents), None):
        raise BadInput(f"{flag} {path} cannot be written, as {file} is a file and not a folder. Name another.")
    if os.path.realpath(path).endswith(layout.JOURNAL_SUFFIX):
        raise BadInput(f"{flag} {path} names a journal. Choose another file.")
    for what, name in inputs:
        if name and os.path.isfile(path) and os.path.isfile(source := user_path(name)) and path.samefile(source):
            raise BadInput(f"{flag} {path} is the run's {what}, which would be lost. Name another file.")
    return path
