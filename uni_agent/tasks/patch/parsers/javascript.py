"""Parsers for the test runners of JavaScript and TypeScript."""

from __future__ import annotations

import re

from uni_agent.tasks.patch.parsers.base import FAILED, LONGEST_LINE, PASSED, SKIPPED, Results, matching

# A name, and perhaps the time that the test took.
TIMED_NAME = r"(?P<name>.+?)(\s\(\d+\s*m?s\))?$"

jest_untrimmed = matching(rf"(?P<mark>.)\s{TIMED_NAME}", {"✓": PASSED, "✕": FAILED, "○": SKIPPED})
jest_json = matching(r"\[(?P<mark>\w+)\]\s(?P<name>.+)", {PASSED: PASSED, FAILED: FAILED})
tap = matching(r"(?P<mark>(not )?ok) \d+ (?P<name>.+)", {"ok": PASSED, "not ok": FAILED})
vitest = matching(
    r"(?P<mark>.)\s(?P<name>.+?)(\s(\d+\s*m?s?|\[skipped\]))?$",
    {"✓": PASSED, "\N{MULTIPLICATION SIGN}": FAILED, "↓": SKIPPED},
)


def jest(line: str) -> Results:
    return ((name.strip(), status) for name, status in jest_untrimmed(line))


class Karma:
    """Suites nest by indentation. The data set's names leave one suite for each step out, and ignore a sibling."""

    _LINE = re.compile(r"(\s*)([✔✖]?)\s(.*)")

    def __init__(self) -> None:
        self._started = self._ended = False
        self._suites: list[str] = []
        self._indent = -1

    def __call__(self, line: str) -> Results:
        self._ended |= line.startswith("SUMMARY:")
        if "Starting browser" in line:
            self._started = True
        elif self._started and not self._ended and (found := self._LINE.match(line[:LONGEST_LINE])):
            indent, mark, name = found.groups()
            if mark:
                yield " > ".join([*self._suites, name]), PASSED if mark == "✔" else FAILED
            elif indent and len(indent) != self._indent:
                self._suites = [*self._suites[:100], name] if len(indent) > self._indent else self._suites[:-1]
                self._indent = len(indent)
