"""Parsers for the test runners of Java."""

from __future__ import annotations

import re
from collections import deque

from uni_agent.tasks.patch.parsers.base import FAILED, LONGEST_LINE, PASSED, Results, matching

ant = matching(r"\[junit\]\s+\[(?P<mark>\w+)\]\s+(?P<name>.*)", {"PASS": PASSED, "FAIL": FAILED, "ERR": FAILED})


class Maven:
    """Each test has a command of its own. Its name is in the shell's trace, and its status is that of the build."""

    def __init__(self) -> None:
        self._names: deque[str] = deque(maxlen=10_000)
        self._early: deque[str] = deque(maxlen=10_000)  # statuses that came before the trace of their command

    def __call__(self, line: str) -> Results:
        if names := re.findall(r"(?=-Dtest=(\S+))", line[: 16 * LONGEST_LINE]):
            self._names.append(names[-1])
        if (line := line.rstrip()).endswith(("BUILD SUCCESS", "BUILD FAILURE")):
            status = PASSED if line.endswith("SUCCESS") else FAILED
            if self._names:
                yield self._names.popleft(), status
            else:
                self._early.append(status)

    def finish(self) -> Results:
        return zip(self._names, self._early, strict=False)


class Gradle:
    """Lines read `Class > test PASSED`, but other output may push the status to a line of its own."""

    def __init__(self) -> None:
        self._running: str | None = None

    def __call__(self, line: str) -> Results:
        line = line.strip()
        if line.startswith(">") or len(line) > LONGEST_LINE:
            return
        name, status = line[:-7], line[-6:]
        if status in (PASSED, FAILED) and len(name) > 1 and line[-7].isspace():
            self._running = None
            yield name, status
        elif len(words := line.split()) == 3 and words[1] == ">":
            self._running = line
        elif self._running and line in (PASSED, FAILED):
            yield self._running, line
            self._running = None
