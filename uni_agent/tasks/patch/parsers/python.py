"""Parsers for the test runners of Python."""

from __future__ import annotations

import re

from uni_agent.tasks.patch.parsers.base import ERROR, FAILED, PASSED, SKIPPED, STATUSES, Results

# None of these parsers finds a result in a line that lacks all of these, and no runner starts or ends with one.
HINT = re.compile(r"PASSED|FAIL|ERROR|SKIPPED|\.\.\.|ok|test_|\.py:|silenced|--version|== | in \d|Ran |Results")

_SKIP_COUNT = re.compile(r"\[\d+\]")
_COLOUR = re.compile(r"\[\d+m")
_CONTROLS = dict.fromkeys(range(1, 32))


def _is_result(words: list[str]) -> bool:
    """`SKIPPED [3] file.py:7: why` names no test."""
    return len(words) > 1 and not (words[0] == SKIPPED and _SKIP_COUNT.fullmatch(words[1]))


def pytest_first_word(line: str) -> Results:
    """A name ends at its first space, even inside its parameters."""
    if line.startswith(STATUSES):
        words = (line.replace(" - ", " ") if line.startswith(FAILED) else line).split(maxsplit=2)
        if _is_result(words):
            yield words[1], words[0]


def pytest_short_paths(line: str) -> Results:
    """A parameter that is an absolute path counts by its last part."""
    for name, status in pytest_first_word(line):
        test, _, rest = name.partition("[")
        parameter, closed, _ = rest.rpartition("]")
        if parameter.startswith("/") and not parameter.startswith("//") and "*" not in parameter:
            parameter = parameter[parameter.rindex("/") :]
        yield f"{test}[{parameter}]" if closed else name, status


def pytest_whole_name(line: str) -> Results:
    """Names keep their spaces, colours are dropped, and the status may come last."""
    line = _COLOUR.sub("", line).translate(_CONTROLS)
    if line.startswith(STATUSES):
        words = (line.partition(" - ")[0] if line.startswith(FAILED) else line).split()
        if _is_result(words):
            yield " ".join(words[1:]), words[0]
    elif line.endswith(STATUSES) and len(words := line.split()) > 1:
        yield " ".join(words[:-1]), words[-1]


def pytest_coloured(line: str) -> Results:
    """What swebench 4.1.0 has in place of `pytest_whole_name`. A name ends at its first space."""
    line = _COLOUR.sub("", line).translate(_CONTROLS)
    if line.startswith(STATUSES):
        yield from pytest_first_word(line)
    elif line.endswith(STATUSES) and len(words := line.split()) > 1:
        yield words[0], words[1]


def matplotlib(line: str) -> Results:
    return pytest_first_word(line.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3"))


def seaborn(line: str) -> Results:
    words = line.split(maxsplit=2)
    if len(words) < 2:
        return
    if line.startswith(FAILED):
        yield words[1], FAILED
    elif f" {PASSED} " in line:
        if words[1] == PASSED:
            yield words[0], PASSED
    elif line.startswith(PASSED):
        yield words[1], PASSED


def sympy(line: str) -> Results:
    """The last test of a file, whose line ends in `[OK]` or `[FAIL]`, has no result."""
    title = line.partition(" ")[2].rpartition(" ")[0]  # as in `____ path.py:test_name ____`
    if ".py:" in title:
        yield title, FAILED
    line = line.strip()
    _, space, mark = line.rpartition(" ")
    if space and line.startswith("test_") and (status := {"ok": PASSED, "F": FAILED, "E": ERROR}.get(mark)):
        yield line.split(maxsplit=1)[0], status


class Django:
    """unittest prints `name ... status`, and whatever the test prints comes between the two."""

    _VERSION = "--version is equivalent to version"
    _MIGRATING = "Applying sites.0002_alter_domain_unique..."
    _BANNER = " ... Testing against Django installed in "

    def __init__(self) -> None:
        self._running: str | None = None
        self._interrupted: str | None = None  # by a second runner's banner, under which other tests may be named
        self._previous = ""

    def __call__(self, raw: str) -> Results:
        line = raw.strip()
        if self._VERSION in line:
            yield self._VERSION, PASSED
        if " ... " in line:
            self._running = line.partition(" ... ")[0]
        yield from self._on_one_line(line)
        if line.startswith("ok") and self._running is not None:
            yield self._running, PASSED
        if self._interrupted is None:
            self._interrupted = raw.partition(self._BANNER)[0] if self._BANNER in raw else None
        elif raw == "ok" and self._previous.endswith(" silenced)."):
            yield self._interrupted, PASSED
            self._interrupted = None
        self._previous = raw

    def _on_one_line(self, line: str) -> Results:
        if line.endswith((" ... ok", " ... OK", " ...  OK")):
            if line.startswith(self._MIGRATING + "test_no_migrations"):
                line = line.removeprefix(self._MIGRATING)
            yield line.rpartition(" ... ")[0], PASSED
        if " ... skipped" in line:
            yield line.partition(" ... skipped")[0], SKIPPED
        for word, status in (("FAIL", FAILED), ("ERROR", ERROR)):
            if line.endswith(f" ... {word}"):
                yield line.partition(f" ... {word}")[0], status
            if line.startswith(f"{word}:") and len(words := line.split(maxsplit=2)) > 1:
                yield words[1], status
