"""Finds the calls in a finished answer, and tells them from prose that mentions a tag or shows a call."""

from __future__ import annotations

import re
from collections.abc import Iterator

from uni_agent.gateway.conversation import Call
from uni_agent.gateway.parsers.base import Found, Parser, Schemas, any_of, skip

_MAX_FAILURES = 128  # after so many openers that began no call, the rest is text: each may have scanned to the end
_CODE_MARK = re.compile(r"(?P<fence>^[ \t]{0,16}(?:`{3,}|~{3,})(?![^\n`]*`))|`+|\n", re.MULTILINE)
_SPACE = re.compile(r"\s*")
_LINE_END = re.compile(r"[ \t]*(?:\r?\n|\Z)")


class Answer:
    def __init__(self, parser: Parser, schemas: Schemas, openers: re.Pattern[str], text: str, cut: bool) -> None:
        """`openers` matches what a call may begin with. `cut` says that the reply reached its token limit."""
        self.unreadable = 0  # the calls that were tried and cannot be read; they stay text
        self._parser, self._schemas, self._openers, self._text, self._cut = parser, schemas, openers, text, cut
        self._last_end = text.rfind(parser.end) if parser.end else -1
        self._last_fence = max(text.rfind("```"), text.rfind("~~~"))
        self._prose_read = 0
        self._fence = self._inline = ""  # the marks that opened the code which the prose is in, if any

    def pieces(self, at: int) -> Iterator[str | Call]:
        """The text and the calls from `at` on."""
        text, given, failures, block_end = self._text, at, 0, -1
        while failures < _MAX_FAILURES and (opener := self._openers.search(text, at)):
            start, at = opener.span()
            self._read_prose(start)
            tagged = text.startswith(self._parser.start, start)
            begins_line = start == block_end or self._begins_line(start)
            if not (tagged or self._last_end > start or (begins_line and not self._parser.needs_a_tag)):
                continue
            found = self._parser.read_block(text, start, self._schemas)
            if self._is_in_code(found.end if found else at):
                at, failures = found.end if found else at, failures + (not found)
            elif found and self._stands_alone(found, tagged, begins_line):
                yield text[given:start]
                yield from found.calls
                given = at = self._prose_read = found.end
                block_end, self._inline = skip(_SPACE, text, at), ""
            elif self._cut and self._last_end < start and (tagged or self._is_attempt(start, at, tagged, begins_line)):
                yield text[given:start]
                return  # a call that was cut off is dropped
            else:
                failures += 1
                if (tagged or begins_line or not found) and self._is_attempt(start, at, tagged, begins_line):
                    self.unreadable += 1
                    at = self._after_attempt(at)
        yield text[given:]

    def _stands_alone(self, found: Found, tagged: bool, begins_line: bool) -> bool:
        """Whether a block is meant as calls. One that lacks its end tag must not be part of a sentence."""
        parser, text = self._parser, self._text
        if found.closed or (tagged and not parser.end):
            return True
        if not tagged and (parser.needs_a_tag or not begins_line):
            return False
        after = skip(_SPACE, text, found.end)
        if after == len(text) or self._openers.match(text, after):
            return not (self._cut and after == len(text))
        following = self._openers.search(text, after)
        ends_later = text.find(parser.end, after, following.start() if following else None) >= 0
        return tagged and not self._cut and not ends_later and bool(_LINE_END.match(text, found.end))

    def _is_attempt(self, start: int, after: int, tagged: bool, begins_line: bool) -> bool:
        parser, text = self._parser, self._text
        if tagged and begins_line and _LINE_END.match(text, after):
            return True
        if not (parser.begins_a_call(text, start, self._schemas) or (tagged and begins_line)):
            return False
        ends_reply = self._last_end > start and skip(_SPACE, text, self._last_end + len(parser.end)) == len(text)
        if not parser.begins_a_call(text, start, self._schemas):
            return ends_reply
        if tagged and not begins_line and parser.end and self._last_end > start and not ends_reply:
            # Unless it ends its line, it is part of a sentence: "Write <tool_call><function=...></tool_call> for that."
            after_block = text.find(parser.end, after) + len(parser.end)
            return bool(_LINE_END.match(text, after_block) or self._openers.match(text, after_block))
        return tagged or ends_reply or (begins_line and not parser.needs_a_tag and self._is_more_than_a_name(after))

    def _is_more_than_a_name(self, after: int) -> bool:
        """A line of prose may begin with an opener, but then a space and a word follow it."""
        return not self._text.startswith(" ", after)

    def _after_attempt(self, at: int) -> int:
        """Go on after the broken block, so that no part of it is run as a call by itself."""
        parser, text = self._parser, self._text
        at = skip(re.compile(rf"(?:\s*{re.escape(parser.start)})*"), text, at)
        following = any_of(filter(None, (parser.start, parser.end))).search(text, at)
        return following.start() if following else len(text)

    def _begins_line(self, at: int) -> bool:
        before = self._text[max(0, at - 32) : at].rstrip(" \t")
        return not before or before.endswith("\n")

    def _read_prose(self, until: int) -> None:
        for mark in _CODE_MARK.finditer(self._text, self._prose_read, until):
            written = mark[0].lstrip(" \t")
            if mark["fence"]:
                self._fence = written if not self._fence else "" if written.startswith(self._fence) else self._fence
            elif written == "\n":
                self._inline = ""
            elif not self._fence:
                self._inline = written if not self._inline else "" if written == self._inline else self._inline
        self._prose_read = until

    def _is_in_code(self, end: int) -> bool:
        """Whether the text that ends at `end` is shown as code. A fence or a backtick that is never closed is none."""
        if self._fence:
            return self._last_fence >= end
        mark = self._inline and _CODE_MARK.search(self._text, end, end + 1000)
        return bool(mark and mark[0] == self._inline)
