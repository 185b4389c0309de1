"""What the built-in parsers share: a block of calls between two tags, either of which may be dropped or doubled."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from uni_agent.gateway.conversation import Call, Json

if TYPE_CHECKING:
    from uni_agent.gateway.parsers.reader import Reader

Schemas = Mapping[str, Json]  # each offered tool's JSON schema of parameters, by its name
NAME = r"[\w.:/-]{1,256}"
NEVER = "(?!)"


class Found(NamedTuple):
    calls: list[Call]
    end: int
    closed: bool  # by the block's end tag


class Parser:
    start: str  # the tag that opens a block of calls
    end = ""  # the tag that closes it, if the family has one
    head = NEVER  # a pattern of how a call begins: text that matches it is a call gone wrong, and is not prose
    separator = r"\s*"  # a pattern of what stands between two calls of a block
    think = ("<think>", "</think>")
    needs_a_tag = False  # whether a call with neither `start` nor `end` is prose, as bare JSON is

    def __init__(self) -> None:
        self._opening = re.compile(rf"(?:{re.escape(self.start)}\s*){{0,8}}")
        self._closing = re.compile(rf"(?:\s*{re.escape(self.end)})+" if self.end else NEVER)
        self._separator = re.compile(self.separator)
        self._head = re.compile(self.head)

    def reader(self, tools: list[Json], thinking: bool, stop: Sequence[str] = ()) -> Reader:
        from uni_agent.gateway.parsers.reader import Reader

        return Reader(self, tools, thinking, stop)

    def opens_reasoning(self, prompt: str) -> bool:
        return prompt[-100:].rstrip().endswith(self.think[0])

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        """The texts with which a call of one of these tools begins if `start` was dropped."""
        return []

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        """The call that begins at `at`, and where it ends. It must not scan far beyond a call that it returns."""
        return None

    def read_block(self, text: str, at: int, schemas: Schemas) -> Found | None:
        calls, end, at = [], at, self._after_start(text, at)
        while found := self.read_call(text, at, schemas):
            calls.append(found[0])
            end = found[1]
            at = skip(self._separator, text, end)
        closing = self._closing.match(text, end)
        return Found(calls, closing.end() if closing else end, bool(closing)) if calls else None

    def begins_a_call(self, text: str, at: int, schemas: Schemas) -> bool:
        return bool(self._head.match(text, self._after_start(text, at)))

    def is_headless(self, text: str) -> bool:
        """Whether this text ends as a call does, though nothing in it opens one."""
        return False

    def _after_start(self, text: str, at: int) -> int:
        return skip(self._opening, text, at)


def skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or NEVER)
