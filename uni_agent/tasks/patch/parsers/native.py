"""Parsers for the test runners of C, C++, Go and Rust."""

from __future__ import annotations

import re
from xml.etree import ElementTree

from uni_agent.tasks.patch.parsers.base import FAILED, PASSED, SKIPPED, Results, XmlReports, matching
from uni_agent.tasks.patch.parsers.javascript import TIMED_NAME

automake = matching(r"(?P<mark>\w+):\s(?P<name>.+)", {"PASS": PASSED, "FAIL": FAILED})
cargo = matching(r"test\s+(?P<name>\S+)\s+\.{3}\s+(?P<mark>\w+)$", {"ok": PASSED, FAILED: FAILED})
go_test = matching(r"--- (?P<mark>\w+): (?P<name>.+) \(.+\)$", {"PASS": PASSED, "FAIL": FAILED, "SKIP": SKIPPED})
googletest = matching(r"(?=.*\)$).*\[\s*(?P<mark>OK|FAILED)\s*\]\s(?P<name>.*)\s\(", {"OK": PASSED, FAILED: FAILED})
micropython = matching(r"(?P<mark>\w+)\s+(?P<name>.+)", {"pass": PASSED, "FAIL": FAILED, "skip": SKIPPED})
_redis = matching(
    rf"\[(?P<mark>\w+)\]:\s{TIMED_NAME}", {"ok": PASSED, "err": FAILED, "skip": SKIPPED, "ignore": SKIPPED}
)


def redis(line: str) -> Results:
    """A failure also names its file."""
    for name, status in _redis(line):
        yield re.sub(r"\s+in\s+\S+$", "", name) if status == FAILED else name, status


class Doctest(XmlReports):
    """The XML report of doctest, the C++ library. Only subcases count as tests."""

    first, last = "<doctest", "</doctest>"

    def results(self, root: ElementTree.Element) -> Results:
        for case in root.iter("TestCase"):
            for subcase in case.iter("SubCase"):
                passed = all(check.get("success") == "true" for check in subcase.iter("Expression"))
                yield f"{case.get('name')} > {subcase.get('name')}", PASSED if passed else FAILED
