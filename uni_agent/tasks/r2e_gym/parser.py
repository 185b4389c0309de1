"""R2E-Gym's way of reading pytest's summary, which its own runners for unittest imitate."""

from __future__ import annotations

import re
from collections.abc import Mapping

from uni_agent.tasks.patch.parsers.base import ERROR, FAILED, PASSED, Results

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def plain(name: str) -> str:
    """A test's name without colours, and without the message that may follow it."""
    return _COLOUR.sub("", name).partition(" - ")[0]


class Summary:
    """A name leaves out its file. So an error in collecting a file is a test whose name is empty.

    The results are those of the first summary, as in the makers' harness. Code under test can print that one itself,
    so the tests to which a later summary does not give their `expected` status are noted as `contradicted`.
    """

    def __init__(self, expected: Mapping[str, str] | None = None) -> None:
        self.contradicted: set[str] = set()
        self._summaries = 0
        self._undisputed = dict(expected or {})
        self._later: dict[str, str] = {}

    def __call__(self, line: str) -> Results:
        if "short test summary info" in line:
            self._end_summary()
            self._summaries += 1
        elif self._summaries and (status := next((s for s in (PASSED, FAILED, ERROR) if s in line), None)):
            name = plain(".".join(line.split("::")[1:]))
            if self._summaries == 1:
                yield name, status
            elif name in self._undisputed:
                self._later[name] = status

    def finish(self) -> Results:
        self._end_summary()
        return iter(())

    def _end_summary(self) -> None:
        if self._summaries > 1:
            agreed = dict(self._undisputed.items() & self._later.items())
            self.contradicted |= self._undisputed.keys() - agreed.keys()
            self._undisputed, self._later = agreed, {}
