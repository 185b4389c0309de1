"""The log parsers of SWE-smith, whose test names differ from SWE-bench's. They follow swesmith 0.0.9."""

from __future__ import annotations

import re
from collections.abc import Collection
from xml.etree import ElementTree

from uni_agent.tasks.patch.parsers import LogFormat, javascript, native, python, ruby_php
from uni_agent.tasks.patch.parsers.base import (
    ERROR,
    FAILED,
    LONGEST_LINE,
    PASSED,
    SKIPPED,
    STATUSES,
    Parser,
    Results,
    XmlReports,
    matching,
    stateless,
)
from uni_agent.tasks.swe_smith import counted

_STATUS = f"(?P<mark>{'|'.join(STATUSES)})"


def _first_of(*parsers: Parser) -> Parser:
    def parse(line: str) -> Results:
        return iter(next((found for parser in parsers if (found := list(parser(line)))), []))

    return parse


def _pytest(pattern: str) -> LogFormat:
    """Unlike `matching`, this reads a line of any length: pytest puts a test's parameters into its name."""
    compiled = re.compile(pattern)

    def parse(line: str) -> Results:
        if found := compiled.match(line):
            yield found["name"], found["mark"]

    return stateless("python", parse, python.HINT)


def _mypy(line: str) -> Results:
    if PASSED in line or FAILED in line:
        yield line.rsplit(maxsplit=1)[-1], PASSED if PASSED in line else FAILED


def _tornado(line: str) -> Results:
    if line.endswith("... ok"):
        yield line.partition(" ... ")[0], PASSED
    elif " ... skipped " in line:
        yield line.partition(" ... ")[0], SKIPPED
    elif line.startswith(("ERROR:", "FAIL:")):
        yield " ".join(line.split(maxsplit=3)[1:3]), FAILED


def _cargo(line: str) -> Results:
    if "... ok" in line or "... FAILED" in line:
        name = line.removeprefix("test ").rsplit(" ... ", 1)[0]
        yield name.strip(), PASSED if "... ok" in line else FAILED


_vitest_line = matching(
    r"(?P<mark>.)\s+(?P<name>[^(]*)",
    {"✓": PASSED, "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT}": FAILED, "✗": FAILED, "○": SKIPPED},
)


_timed_vitest_line = _first_of(
    matching(r"\s*(?P<mark>\S)\s(?P<name>.*)\s\d+ms", {"✓": PASSED, "✗": FAILED}, strip=False),
    matching(r"\s*(?P<mark>\S)\s(?P<name>.*)", {"✓": PASSED, "✖": FAILED}, strip=False),
)
_node_line = matching(r"(?P<mark>.)\s(?P<name>.*?)\s\([.\d]+ms\)", {"✔": PASSED, "✖": FAILED})


def _trimmed(parser: Parser) -> LogFormat:
    return stateless("javascript", lambda line: ((name.strip(), status) for name, status in parser(line)))


def _testdox(line: str) -> Results:
    return ((name.strip(), status) for name, status in ruby_php.testdox(line) if name.strip())


def _surefire(line: str) -> Results:
    line = line[:LONGEST_LINE].strip()
    if new := re.match(r"\[(INFO|ERROR)\]\s+(.*?)\s+--\s+Time elapsed:\s+[\d.]+\s", line):
        yield new[2], FAILED if new[1] == ERROR and line.endswith("<<< FAILURE!") else PASSED
    elif old := re.match(r"(\w+)\(([\w.]+)\)\s+Time elapsed:\s+[\d.]+\s+sec", line, re.ASCII):
        yield f"{old[2]}.{old[1]}", PASSED


class _StrictSurefire:
    """The makers' parser takes a test that threw for passed.

    Their PASS_TO_PASS lists may rely on that, so such a test counts against a patch unless the gold patch's throws too.
    """

    def __init__(self, targets: Collection[str], others: Collection[str]) -> None:
        self.irregularities: set[str] = set()
        self._targets, self._others = targets, others

    def __call__(self, line: str) -> Results:
        for name, status in _surefire(line):
            if name in self._others and ("<<< ERROR" in line or "<<< FAILURE" in line):
                self.irregularities.add(f"the test {name} threw an exception")
            yield name, FAILED if "<<< " in line and name in self._targets else status


def strict_surefire(targets: Collection[str], others: Collection[str]) -> LogFormat:
    return LogFormat("java", lambda: _StrictSurefire(targets, others))


class _JunitXml(XmlReports):
    first, last = "<?xml version", "</testsuite>"

    def results(self, root: ElementTree.Element) -> Results:
        for case in root.iter("testcase"):
            tags = {child.tag for child in case}
            status = FAILED if tags & {"failure", "error"} else SKIPPED if "skipped" in tags else PASSED
            yield f"{case.get('classname', root.get('name', ''))}.{case.get('name', '')}", status


class _CTest:
    """A test that crashed or timed out is named only in the list of failures at the end."""

    _RESULT = re.compile(r"\d/\d+\s+Test\s+#\d+:\s+([\w/.-]+)\s+\.+\s+(passed|failed)", re.IGNORECASE)

    def __init__(self) -> None:
        self._in_failures = False

    def __call__(self, line: str) -> Results:
        for name, word in self._RESULT.findall(line[:LONGEST_LINE]):
            yield name, word.upper()
        if self._in_failures and (failure := re.match(r"\s+\d+\s+-\s+([\w/.-]+)", line)):
            yield failure[1], FAILED
        elif line.strip():
            self._in_failures = line.endswith("The following tests FAILED:")


_unittest = matching(
    r"(?P<name>[a-zA-Z0-9_,.\s()'-]+)\s\.{3}\s(?P<mark>\w+)$",
    {"ok": PASSED, "FAIL": FAILED, ERROR: ERROR},
    strip=False,
)
_go = _first_of(
    matching(r"--- (?P<mark>\w+): (?P<name>\S+)", {"PASS": PASSED, "FAIL": FAILED, "SKIP": SKIPPED}),
    matching(r"(?P<mark>FAIL):?\s?(?P<name>.+?)\s", {"FAIL": FAILED}),  # a whole package
)
_mocha = _first_of(
    matching(rf"(?P<mark>.)\s{javascript.TIMED_NAME}", {"✓": PASSED, "✔": PASSED, "✖": FAILED, "-": SKIPPED}),
    matching(rf"\d+(?P<mark>\))\s+{javascript.TIMED_NAME}", {")": FAILED}),
)
_GTEST = r"(?!.*\d\s+tests?[.,])\[\s*(?P<mark>\w+)\s*\]\s+(?!\d+(?![\w:/.]))(?P<name>[\w:/.]+)"
_gtest = _first_of(
    matching(_GTEST, {"OK": PASSED, PASSED: PASSED, SKIPPED: SKIPPED, "DISABLED": SKIPPED}),
    matching(_GTEST + r"(\s+\(|$)", {FAILED: FAILED}),
)
_dotnet = matching(
    r"(?P<mark>Passed|Failed|Skipped)\S*\s+(?P<name>\S+)", {"Passed": PASSED, "Failed": FAILED, "Skipped": SKIPPED}
)

# By the names in commands.json.
PARSERS = {
    "pytest": _pytest(rf"(?P<name>\S+)\s+{_STATUS}"),
    "pytest_summary": _pytest(rf"{_STATUS}\s(?P<name>\S+)"),
    "pytest_xdist": _pytest(rf"\[gw\d\]\s{_STATUS}\s(?P<name>\S+)"),
    "mypy": stateless("python", _mypy, python.HINT),
    "tornado": stateless("python", _tornado, python.HINT),
    "unittest": stateless("python", _unittest, python.HINT),
    "go": stateless("go", _go),
    "cargo": stateless("rust", _cargo),
    "jest": stateless("javascript", javascript.jest_untrimmed),
    "mocha": stateless("javascript", _mocha),
    "mocha_or_count": LogFormat("javascript", lambda: counted.Mocha(_mocha)),
    "vitest": _trimmed(_vitest_line),
    "vitest_timed": _trimmed(_timed_vitest_line),
    "node": _trimmed(_node_line),
    "jasmine": LogFormat("javascript", counted.Jasmine),
    "karma": LogFormat("javascript", counted.Karma),
    "turbo": LogFormat("javascript", counted.Turbo),
    "catch2": LogFormat("c", counted.Catch2),
    "surefire": stateless("java", _surefire),
    "junit_xml": LogFormat("java", _JunitXml),
    "ctest": LogFormat("c", _CTest),
    "gtest": stateless("c", _gtest),
    "automake": stateless("c", native.automake),
    "redis": stateless("c", native.redis),
    "testdox": stateless("php", _testdox),
    "dotnet": stateless("csharp", _dotnet),
}
