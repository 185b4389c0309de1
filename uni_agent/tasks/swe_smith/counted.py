"""The parsers of SWE-smith that make up test names, such as `test_0` and `test_1`, from the counts in a summary."""

from __future__ import annotations

import re
from typing import ClassVar

from uni_agent.tasks.patch.parsers.base import FAILED, LONGEST_LINE, PASSED, SKIPPED, Parser, Results

MOST_TESTS = 200_000  # the code under test can print any count


def _numbered(prefix: str, count: int, status: str, first: int = 1) -> Results:
    return ((f"{prefix}{first + index}", status) for index in range(min(count, MOST_TESTS)))


class _Counts:
    """Keeps the numbers of the first line that each pattern finds. They count only if `named` finds no test."""

    patterns: ClassVar[dict[str, str]]

    def __init__(self, named: Parser = lambda _: iter(())) -> None:
        self._named, self._has_names = named, False
        self._found: dict[str, list[int]] = {}

    def __call__(self, line: str) -> Results:
        for result in self._named(line):
            self._has_names = True
            yield result
        for key, pattern in self.patterns.items():
            if found := re.search(pattern, line[:LONGEST_LINE]):
                self.note(key, [int(number or 0) for number in found.groups()])

    def note(self, key: str, numbers: list[int]) -> None:
        self._found.setdefault(key, numbers)

    def numbers(self, key: str) -> list[int]:
        return self._found.get(key) or [0] * re.compile(self.patterns[key]).groups

    def finish(self) -> Results:
        return iter(()) if self._has_names else self.made_up()

    def made_up(self) -> Results:
        raise NotImplementedError


_COUNT = r"(?<!\d)(\d+)"


class Jasmine(_Counts):
    patterns: ClassVar = {"all": rf"{_COUNT}\s+specs?,\s+(\d+)\s+failures?(?:,\s+(\d+)\s+pending\s+spec)?"}

    def made_up(self) -> Results:
        total, failed, pending = self.numbers("all")
        yield from _numbered("jasmine_spec_", total - failed - pending, PASSED)
        yield from _numbered("jasmine_spec_failed_", failed, FAILED)
        yield from _numbered("jasmine_spec_pending_", pending, SKIPPED)


class Karma(_Counts):
    """Karma prints its counts after every test, so the highest ones count."""

    patterns: ClassVar = {
        PASSED: r"Executed\s+(\d+)\s+of\s+\d+\s+SUCCESS",
        FAILED: r"Executed\s+\d+\s+of\s+\d+\s+\((\d+)\s+FAILED\)",
        SKIPPED: r"Executed\s+\d+\s+of\s+\d+\s+\((\d+)\s+skipped\)",
    }

    def note(self, key: str, numbers: list[int]) -> None:
        self._found[key] = max(numbers, self.numbers(key))

    def made_up(self) -> Results:
        for status, word in ((PASSED, ""), (FAILED, "failed_"), (SKIPPED, "skipped_")):
            yield from _numbered(f"karma_unit_test_{word}", self.numbers(status)[0], status)


class Mocha(_Counts):
    patterns: ClassVar = {PASSED: rf"{_COUNT}\s+passing", FAILED: rf"{_COUNT}\s+failing"}

    def made_up(self) -> Results:
        yield from _numbered("test_", self.numbers(PASSED)[0], PASSED, first=0)
        yield from _numbered("test_failed_", self.numbers(FAILED)[0], FAILED, first=0)


class Catch2(_Counts):
    """Its default reporter names no test that passes."""

    patterns: ClassVar = {
        "some": r"(?i)test cases:\s*\d+\s*\|\s*(\d+)\s*passed\s*\|\s*(\d+)\s*failed",
        "all": rf"(?i)All tests passed\s*\(.*?{_COUNT}\s+test cases?\)",
    }

    def made_up(self) -> Results:
        passed, failed = self._found.get("some") or [*self.numbers("all"), 0]
        yield from _numbered("test_passed_", passed, PASSED)
        yield from _numbered("test_failed_", failed, FAILED)


class Turbo(_Counts):
    """A task of Turborepo has passed once it prints a line. Its failure often shows only in the exit status."""

    patterns: ClassVar = {"all": r"Tasks:\s+(\d+)\s+successful,\s+(\d+)\s+total"}

    def __init__(self) -> None:
        super().__init__(self._tasks)

    def _tasks(self, line: str) -> Results:
        line = line[:LONGEST_LINE]
        if task := re.match(r"\s*(\S+?:test\S*)\s*:", line):
            yield task[1], PASSED
        name, colon, _ = line.partition(":")
        if colon and "ERROR" in line and "test" in name.lower():
            yield name.strip(), FAILED

    def made_up(self) -> Results:
        passed, total = self.numbers("all")
        yield from _numbered("turbo_task_", passed, PASSED, first=0)
        yield from _numbered("turbo_task_failed_", total - passed, FAILED, first=0)
