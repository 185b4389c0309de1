"""Read a test run's output as it comes, in bounded memory, and judge it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from uni_agent.tasks.patch.parsers import LogFormat
from uni_agent.tasks.patch.parsers.base import ERROR, FAILED, PASSED, SKIPPED, XFAIL, Results

START = ">>>>> Start Test Output"
END = ">>>>> End Test Output"
EXIT_CODE = ">>>>> Test Exit Code"
COMMAND_FAILED = ">>>>> Command Failed"
MISSING = "MISSING"
UNFINISHED = "the test runner began and never finished"

LINE_LIMIT = 256 << 10  # a longer line keeps its two ends
FLOOD = 16 << 20  # past this many bytes, only lines that may hold a result are parsed
NAMES_LIMIT = 16 << 20  # past this many bytes of results, only those of the row's tests are kept
PASSING = (PASSED, XFAIL)
_FAILING = (FAILED, ERROR)
# The first line of pytest, and the last lines of pytest, sympy, unittest and the plugins pytest-pretty and -sugar.
_RUNNER_EDGE = re.compile(
    r"(?:\x1b\[[\d;]*m)*"
    r"(?:=+ (?:(?P<first>test session starts)|.{1,200} in [\d.]+ ?s|tests finished:)|Ran \d+ tests? in "
    r"|Results(?:\x1b\[[\d;]*m)* \([\d.]+s\))"
)
_BUILD = re.compile(
    r"^(\w+=\S* )*(\S*/)?(c?make|ninja|meson|scons|g?cc|[cg]\+\+|clang\S*|javac|rustc|tsc)(\s|$)"
    r"|\b(build|build_ext|compile)(\.\w+)?(\s|$)"
)


@dataclass(frozen=True)
class Rules:
    """Where the harnesses differ in how they get from statuses to a verdict."""

    skipped_target_passes: bool = False  # only a failed or missing test counts against a patch
    truncated_names: bool = False  # a name that was cut short in its parameters matches by prefix
    checks_exit_status: bool = False  # a runner that exits with an error must report a failure
    reads_whole_log: bool = False  # if there is no result between the markers
    builds: bool = False  # the commands before the tests compile the project, so old binaries run if they fail
    builds_in_tests: bool = False  # the test command may do so itself

    def strict(self) -> Rules:
        return dataclasses.replace(self, skipped_target_passes=False, reads_whole_log=False)


SWEBENCH_5 = Rules(truncated_names=True, checks_exit_status=True)
SWEBENCH_4 = Rules(skipped_target_passes=True, reads_whole_log=True)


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
        self,
        log_format: LogFormat,
        fail_to_pass: Sequence[str],
        pass_to_pass: Sequence[str],
        nonce: str = "",
        rules: Rules = SWEBENCH_5,
        expected: Mapping[str, str] | None = None,
    ) -> None:
        self.statuses: dict[str, str] = {}
        self.failed_commands: list[str] = []  # those before the tests
        self.failed_builds: list[str] = []  # those in the test command, before its first result
        self.overturned: set[str] = set()  # the row's tests whose good result another part of the log contradicts
        self.late: set[str] = set()  # the row's tests that were reported as passed only after the runner's last line
        self.started = False
        self.ended = False
        self.exit_code: int | None = None
        self.rules = rules
        self._format, self._parser = log_format, log_format.make()
        self._fail_to_pass, self._pass_to_pass, self._expected = fail_to_pass, pass_to_pass, expected
        self._wanted = {*fail_to_pass, *pass_to_pass}
        self._prefixes = tuple(filter(self._is_truncated, self._wanted))
        self._nonce = nonce
        self._rest = b""
        self._size = 0
        self._names_size = 0
        self._runners = 0  # that have started and not finished; the tests of pytest itself nest them
        self._runner_finished = False

    def add(self, data: bytes) -> None:
        self._size += len(data)
        whole, newline, rest = (self._rest + data).rpartition(b"\n")
        self._rest = rest if len(rest) <= LINE_LIMIT else rest[: LINE_LIMIT // 2] + rest[-LINE_LIMIT // 2 :]
        if newline:
            self._read(_text(whole + newline))

    def _read(self, text: str) -> None:
        if not self.started:
            before, found, text = text.partition(START + self._nonce)
            self.failed_commands += re.findall(re.escape(COMMAND_FAILED + self._nonce) + ": (.+)", before)
            self.started = bool(found)
        if self.started and not self.ended:
            tests, found, text = text.partition(END + self._nonce)
            self.ended = bool(found)
            if not self.statuses:
                tests = self._read_builds(tests)
            hint = self._format.hint
            if self._size <= FLOOD or hint is None:
                self._parse(tests.removesuffix("\n").split("\n"))
            elif hint.search(tests):
                self._parse(filter(hint.search, tests.split("\n")))
        if self.ended and (code := re.search(re.escape(EXIT_CODE) + r": (\d{1,3})", text)):
            self.exit_code = int(code[1]) if self.exit_code is None else self.exit_code

    def _read_builds(self, text: str) -> str:
        """Note the build commands that fail before the first result. Return the text that is still to be parsed."""
        while self.rules.builds_in_tests and not self.statuses:
            before, found, after = text.partition(COMMAND_FAILED + self._nonce + ": ")
            if not found:
                break
            self._parse(before.split("\n"))
            command, _, text = after.partition("\n")
            if not self.statuses and _BUILD.search(command) and len(self.failed_builds) < 100:
                self.failed_builds.append(command)
        return text

    def _parse(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._record(self._parser(line))
            if edge := _RUNNER_EDGE.match(line):
                self._runners = self._runners + 1 if edge["first"] else max(self._runners - 1, 0)
                self._runner_finished = not self._runners

    def _record(self, results: Results) -> None:
        for name, status in results:
            before = self.statuses.get(name)
            if before is None and name not in self._wanted:
                if self._names_size > NAMES_LIMIT * (2 if name.startswith(self._prefixes) else 1):
                    continue
                self._names_size += len(name) + 200
            if before in _FAILING and status not in _FAILING and self._is_wanted(name):
                self.overturned.add(name)
            elif self._runner_finished and before not in PASSING and status in PASSING and self._is_wanted(name):
                self.late.add(name)
            self.statuses[name] = status[:100]

    def _is_wanted(self, name: str) -> bool:
        return name in self._wanted or name.startswith(self._prefixes)

    def _is_truncated(self, name: str) -> bool:
        return self.rules.truncated_names and name.count("[") > name.count("]")

    def verdict(self, output: bytes = b"") -> Verdict:
        """Call this once, at the end. `output` is the whole log, as far as it was kept."""
        self.add(b"\n")
        self._finish()
        if self.rules.reads_whole_log and not self.statuses:
            self._parser = self._format.make()
            self._parse(_text(output).split("\n"))
            self._finish()
        broken = {name for name, status in self.statuses.items() if status == ERROR and name.endswith(".py")}
        self.overturned |= {  # pytest runs no test of a file that it cannot load
            name for name in self._wanted if name.partition("::")[0] in broken and self.statuses.get(name) in PASSING
        }
        must_pass = {name: self._status(name) for name in self._fail_to_pass}
        must_stay = {name: self._status(name) for name in self._pass_to_pass}
        if self._expected is not None:
            must_stay |= {name: status for name, status in self.statuses.items() if name not in self._expected}
        failed = [name for name, status in must_pass.items() if self._fails(name, status, PASSING)]
        failed += [name for name, status in must_stay.items() if self._fails(name, status, (*PASSING, SKIPPED))]
        return Verdict(must_pass, must_stay, failed, self._problem())

    def _finish(self) -> None:
        if finish := getattr(self._parser, "finish", None):
            self._record(finish())
        self.overturned |= getattr(self._parser, "contradicted", set())

    def _fails(self, name: str, status: str, good: tuple[str, ...]) -> bool:
        if self._expected is not None:
            return status != self._expected.get(name)
        return status in (*_FAILING, MISSING) if self.rules.skipped_target_passes else status not in good

    def _status(self, name: str) -> str:
        """A name that was cut short stands for all that begin with it, if they agree."""
        if name in self.statuses or not self._is_truncated(name):
            return self.statuses.get(name, MISSING)
        found = [status for other, status in self.statuses.items() if other.startswith(name)]
        return found[0] if len({status in PASSING for status in found}) == 1 else MISSING

    @property
    def unexplained_exit(self) -> str | None:
        if self.exit_code and set(_FAILING).isdisjoint(self.statuses.values()):
            return f"the test runner exited with status {self.exit_code} but reported no failure"
        return None

    @property
    def unfinished_runner(self) -> str | None:
        """Set if pytest's first line has no last line, as when the code under test ends the process."""
        return UNFINISHED if self._runners else None

    @property
    def parser_irregularities(self) -> set[str]:
        return getattr(self._parser, "irregularities", set())

    def _problem(self) -> str | None:
        if not self.started:
            return "the script ended before the tests began"
        if any(command.startswith("git apply") for command in self.failed_commands):
            return "test_patch did not apply"
        if not self.ended:
            return "the script ended during the tests"
        if not self.statuses:
            return "the test runner reported no test"
        return self.unexplained_exit if self.rules.checks_exit_status else None


def _text(data: bytes) -> str:
    return data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
