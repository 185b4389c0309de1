"""What all log parsers share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from xml.etree import ElementTree

PASSED, FAILED, ERROR, SKIPPED, XFAIL = STATUSES = ("PASSED", "FAILED", "ERROR", "SKIPPED", "XFAIL")

Results = Iterator[tuple[str, str]]
# A parser is called with each line of a log. If it has a method `finish`, that gives the results that it held back.
# If it has a set `contradicted`, strict grading doubts the results of those tests. If it has a set
# `irregularities`, each is a reason for a wrong answer, unless the gold patch's log gives it too.
Parser = Callable[[str], Results]

LONGEST_LINE = 4096  # a pattern that may backtrack is not tried on a longer one
XML_LIMIT = 32 << 20


@dataclass(frozen=True)
class LogFormat:
    language: str  # a key of `steering.LANGUAGES`
    make: Callable[[], Parser]  # a parser for one log
    hint: re.Pattern[str] | None = None  # if set, the lines that it does not find can be skipped


def stateless(language: str, parser: Parser, hint: re.Pattern[str] | None = None) -> LogFormat:
    return LogFormat(language, lambda: parser, hint)


def matching(pattern: str, statuses: Mapping[str, str], *, strip: bool = True) -> Parser:
    """A parser for one result a line. `pattern` has the groups `name` and `mark`, and `statuses` explains the marks."""
    compiled = re.compile(pattern)

    def parse(line: str) -> Results:
        found = compiled.match(line.strip() if strip else line) if len(line) <= LONGEST_LINE else None
        if found and found["mark"] in statuses:
            yield found["name"], statuses[found["mark"]]

    return parse


class XmlReports:
    """The base of parsers for XML documents in a log, each from the text `first` to the text `last`."""

    first: str
    last: str

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0

    def __call__(self, line: str) -> Results:
        while self._lines or self.first in line:
            inside, found, line = line[0 if self._lines else line.index(self.first) :].partition(self.last)
            self._size += len(inside) + 60
            if self._size <= XML_LIMIT or not self._lines:
                self._lines.append(inside)
            if not found:
                return
            text, self._lines, self._size = "\n".join(self._lines) + found, [], 0
            try:
                root = ElementTree.fromstring(text)
            except (ElementTree.ParseError, LookupError, ValueError):
                continue
            yield from self.results(root)

    def results(self, root: ElementTree.Element) -> Results:
        raise NotImplementedError
