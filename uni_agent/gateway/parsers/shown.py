"""Finds the parts of an answer that are shown as code, in a fence or between backticks."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable

_MARK = re.compile(r"`+|~{3,}|\n")
_AFTER_FENCE = re.compile(r"[ \t]*+(?P<language>[^\n`~]*+)(?:\n|\Z)")
_ONE_WORD = re.compile(r"[\w+#-]*\s*")


class Code:
    """A fence or a backtick that is never closed shows nothing."""

    def __init__(self, text: str, prose: Iterable[tuple[int, int]]) -> None:
        """`prose` has the spans of the text outside calls, since a mark in a call's value opens and closes nothing."""
        self._text = text
        self._spans: list[tuple[int, int]] = []  # in order, and none inside another
        self._fences: list[re.Match[str]] = []  # the open ones
        self._inline: re.Match[str] | None = None
        for start, end in prose:
            for mark in _MARK.finditer(text, start, end):
                self._read(mark, start)
                start = mark.end()
        self.balanced = not self._fences  # if not, the fence that the model left open may be another than we think

    def __contains__(self, at: int) -> bool:
        before = bisect.bisect(self._spans, (at, at))
        return bool(before) and at < self._spans[before - 1][1]

    def _read(self, mark: re.Match[str], previous: int) -> None:
        if mark[0] == "\n":
            if self._inline and self._text[previous : mark.start()].strip():
                self._inline = None  # backticks reach over several lines only around calls
        elif self._inline and mark[0] == self._inline[0]:
            self._close(self._inline, mark)
        elif len(mark[0]) >= 3 and (rest := _AFTER_FENCE.match(self._text, mark.end())) and self._may_fence(mark, rest):
            self._read_fence(mark, closes=not rest["language"].strip())
        elif mark[0][0] == "`" and not self._inline:
            self._inline = mark

    def _may_fence(self, mark: re.Match[str], rest: re.Match[str]) -> bool:
        """Models also put a fence at the end of a line of text."""
        return begins_line(self._text, mark.start()) or (mark[0][0] == "`" and bool(_ONE_WORD.fullmatch(rest[0])))

    def _read_fence(self, mark: re.Match[str], closes: bool) -> None:
        self._inline = None
        if self._fences and not mark[0].startswith(self._fences[-1][0]):
            return  # a shorter fence, or one of the other kind, is content
        if self._fences and closes:
            self._close(self._fences.pop(), mark)
        else:
            self._fences.append(mark)

    def _close(self, opening: re.Match[str], closing: re.Match[str]) -> None:
        while self._spans and self._spans[-1][0] > opening.start():
            self._spans.pop()
        self._spans.append((opening.start(), closing.start()))
        self._inline = None


def line_before(text: str, at: int) -> str:
    """The last few characters of the line before `at`, less white space at their end."""
    return text[max(0, at - 32) : at].rpartition("\n")[2].rstrip(" \t")


def begins_line(text: str, at: int) -> bool:
    return not line_before(text, at)
