"""Read an evaluation's output as it comes, in bounded memory, and judge it by the rules of swebench 5.0.2."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from uni_agent.tasks.swe_bench.parsers import ERROR, FAILED, HINT, PASSED, SKIPPED, XFAIL, Parser

START = ">>>>> Start Test Output"
END = ">>>>> End Test Output"
EXIT_CODE = ">>>>> Test Exit Code"
COMMAND_FAILED = ">>>>> Command Failed"
MISSING = "MISSING"

LINE_LIMIT = 256 << 10  # a longer line keeps its two ends
FLOOD = 16 << 20  # past this many bytes, only lines that may hold a result are parsed
NAMES_LIMIT = 16 << 20  # past this many bytes of results, only those of the row's tests are kept
_PASSING = (PASSED, XFAIL)
_FAILING = (FAILED, ERROR)


@dataclass(frozen=True)
class Verdict:
    fail_to_pass: dict[str, str]  # each test's status
    pass_to_pass: dict[str, str]
    failed_tests: list[str]
    problem: str | None  # why the log as a whole proves nothing

    @property
    def resolved(self) -> bool:
        return not self.failed_tests and not self.problem


class EvalLog:
    """Parses a test log. The script prints a random `nonce` after each marker, so a patch cannot fake a marker."""

    def __init__(
        self, parser: Parser, fail_to_pass: Sequence[str], pass_to_pass: Sequence[str], nonce: str = ""
    ) -> None:
        self.statuses: dict[str, str] = {}
        self.failed_commands: list[str] = []  # those before the tests
        self.overturned: set[str] = set()  # the row's tests that were reported as failed, and later as not
        self.started = False
        self.ended = False
        self.exit_code: int | None = None
        self._parser = parser
        self._fail_to_pass, self._pass_to_pass = fail_to_pass, pass_to_pass
        self._wanted = {*fail_to_pass, *pass_to_pass}
        self._prefixes = tuple(filter(_is_truncated, self._wanted))
        self._nonce = nonce
        self._rest = b""
        self._size = 0
        self._names_size = 0

    def add(self, data: bytes) -> None:
        self._size += len(data)
        whole, newline, rest = (self._rest + data).rpartition(b"\n")
        self._rest = rest if len(rest) <= LINE_LIMIT else rest[: LINE_LIMIT // 2] + rest[-LINE_LIMIT // 2 :]
        if newline:
            self._read((whole + newline).decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n"))

    def _read(self, text: str) -> None:
        if not self.started:
            before, found, text = text.partition(START + self._nonce)
            self.failed_commands += re.findall(re.escape(COMMAND_FAILED + self._nonce) + ": (.+)", before)
            self.started = bool(found)
        if self.started and not self.ended:
            tests, found, text = text.partition(END + self._nonce)
            self.ended = bool(found)
            if self._size <= FLOOD:
                self._parse(tests.removesuffix("\n").split("\n"))
            elif HINT.search(tests):
                self._parse(filter(HINT.search, tests.split("\n")))
        if self.ended and (code := re.search(re.escape(EXIT_CODE) + r": (\d{1,3})", text)):
            self.exit_code = int(code[1]) if self.exit_code is None else self.exit_code

    def _parse(self, lines: Iterable[str]) -> None:
        for line in lines:
            for name, status in self._parser(line):
                if name not in self.statuses and name not in self._wanted:
                    if self._names_size > NAMES_LIMIT * (2 if name.startswith(self._prefixes) else 1):
                        continue
                    self._names_size += len(name) + 200
                if self.statuses.get(name) in _FAILING and status not in _FAILING and self._is_wanted(name):
                    self.overturned.add(name)
                self.statuses[name] = status[:100]

    def _is_wanted(self, name: str) -> bool:
        return name in self._wanted or name.startswith(self._prefixes)

    def verdict(self) -> Verdict:
        self.add(b"\n")
        must_pass = {name: self._status(name) for name in self._fail_to_pass}
        must_stay = {name: self._status(name) for name in self._pass_to_pass}
        failed = [name for name, status in must_pass.items() if status not in _PASSING]
        failed += [name for name, status in must_stay.items() if status not in (*_PASSING, SKIPPED)]
        return Verdict(must_pass, must_stay, failed, self._problem())

    def _status(self, name: str) -> str:
        """A name that was cut short stands for all that begin with it, if they agree."""
        if name in self.statuses or not _is_truncated(name):
            return self.statuses.get(name, MISSING)
        found = [status for other, status in self.statuses.items() if other.startswith(name)]
        return found[0] if len({status in _PASSING for status in found}) == 1 else MISSING

    def _problem(self) -> str | None:
        if not self.started:
            return "the script ended before the tests began"
        if any(command.startswith("git apply") for command in self.failed_commands):
            return "test_patch did not apply"
        if not self.ended:
            return "the script ended during the tests"
        if not self.statuses:
            return "the test runner reported no test"
        if self.exit_code and set(_FAILING).isdisjoint(self.statuses.values()):
            return f"the test runner exited with status {self.exit_code} but reported no failure"
        return None


def _is_truncated(name: str) -> bool:
    return name.count("[") > name.count("]")
