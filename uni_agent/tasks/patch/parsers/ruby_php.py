"""Parsers for the test runners of Ruby and PHP."""

from __future__ import annotations

import re

from uni_agent.tasks.patch.parsers.base import FAILED, LONGEST_LINE, PASSED, SKIPPED, Results, matching

_MARKS = {".": PASSED, "F": FAILED, "E": FAILED, "O": SKIPPED}

cucumber = matching(r"(?P<name>.*) \.+(?P<mark>[.F])", _MARKS)
minitest = matching(r"(?=.*=)(?P<name>.+)\. .*=.*(?P<mark>[.FE])", _MARKS)
rspec = matching(r"(?P<name>.+) - (?P<mark>passed|failed)", {"passed": PASSED, "failed": FAILED})
test_unit = matching(r"(test: )?(?P<name>.+):\s+(?P<mark>\.|[EFO]\b)", _MARKS)
testdox = matching(r"\s*(?P<mark>[✔✘↩])\s*(?P<name>.*)", {"✔": PASSED, "✘": FAILED, "↩": SKIPPED}, strip=False)


class PhpUnit:
    """With `--testdox`, a heading such as `Round (Tests\\Round)` comes before the tests of each class."""

    def __init__(self) -> None:
        self._suite: str | None = None

    def __call__(self, line: str) -> Results:
        if heading := re.fullmatch(r"(\w.+) \(.+\)", line[:LONGEST_LINE]):
            self._suite = heading[1]
        for name, status in testdox(line):
            yield f"{self._suite} > {name}", status
