"""R2E-Gym's way of reading pytest's summary, which its own runners for unittest imitate."""

from __future__ import annotations

import re

from uni_agent.tasks.patch.parsers.base import ERROR, FAILED, PASSED, Results

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def plain(name: str) -> str:
    """A test's name without colours, and without the message that may follow it."""
    return _COLOUR.sub("", name).partition(" - ")[0]


class Summary:
    """A name leaves out its file. So an error in collecting a file is a test whose name is empty."""

    def __init__(self) -> None:
        self._summaries = 0

    def __call__(self, line: str) -> Results:
        if "short test summary info" in line:
            self._summaries += 1
        elif self._summaries == 1 and (status := next((s for s in (PASSED, FAILED, ERROR) if s in line), None)):
            yield plain(".".join(line.split("::")[1:])), status
