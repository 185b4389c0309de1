"""Finds the calls in a finished answer, and tells them from prose that mentions a tag or shows a call."""

from __future__ import annotations

import re
from collections.abc import Iterator

from uni_agent.gateway.conversation import Call
from uni_agent.gateway.parsers.base import Found, Parser, Schemas, any_of, skip
from uni_agent.gateway.parsers.shown import Code, begins_line, line_before

_MAX_FAILURES = 128  # after so many openers that began no call, the rest is text: each may have scanned to the end
_SPACE = re.compile(r"\s*")
_LINE_END = re.compile(r"[ \t]*(?:\r?\n|\Z)")
_SENTENCE_END = re.compile(r"(?<!e\.g)(?<!i\.e)[.!?\u3002\uff01\uff1f]\Z")
_SENTENCE_GOES_ON = re.compile(r"""[ \t]*+(?:(?![A-Z])[^\W\d]|[.,;:!?()*"'\u2019\u201d\u3002\uff0c])""")
_QUOTATION = re.compile(r"[ >]*>")


class Answer:
    def __init__(self, parser: Parser, schemas: Schemas, openers: re.Pattern[str], text: str, cut: bool) -> None:
        """`openers` matches what a call may begin with. `cut` says that the reply reached its token limit."""
        self.unreadable = 0  # the calls that were tried and cannot be read; they stay text
        self._parser, self._schemas, self._openers, self._text, self._cut = parser, schemas, openers, text, cut
        self._last_end = text.rfind(parser.end) if parser.end else -1
        self._last_mark = max(text.rfind("`"), text.rfind("~"))
        self._blocks: dict[int, Found | None] = {}
        self._code: Code | None = None

    def pieces(self, at: int) -> Iterator[str | Call]:
        """The text and the calls from `at` on."""
        text, given, failures, block_end = self._text, at, 0, -1
        while failures < _MAX_FAILURES and (opener := self._openers.search(text, at)):
            start, at = opener.span()
            tagged = text.startswith(self._parser.start, start)
            begins = start == block_end or begins_line(text, start)
            if not self._may_open(start, tagged, begins):
                continue
            found = self._block(start)
            if code := self._code_around(start, found):
                self.unreadable += bool(found and begins and found.closed and not code.balanced)
                at, failures = found.end if found else at, failures + (not found)
            elif found and not begins and (end := self._mention_end(start, found)):
                at = end
            elif found and self._stands_alone(found, tagged, begins):
                yield text[given:start]
                yield from found.calls
                given = at = found.end
                block_end = skip(_SPACE, text, at)
            elif self._cut and self._last_end < start and (tagged or self._is_attempt(start, at, tagged, begins)):
                yield text[given:start]
                return  # a call that was cut off is dropped
            else:
                failures += 1
                if (tagged or begins or not found) and self._is_attempt(start, at, tagged, begins):
                    self.unreadable += 1
                    at = self._after_attempt(at)
        yield text[given:]

    def _may_open(self, start: int, tagged: bool, begins_line: bool) -> bool:
        return tagged or self._last_end > start or (begins_line and not self._parser.needs_a_tag)

    def _block(self, start: int) -> Found | None:
        if start not in self._blocks:
            self._blocks[start] = self._parser.read_block(self._text, start, self._schemas)
        return self._blocks[start]

    def _code_around(self, start: int, found: Found | None) -> Code | None:
        """The answer's code, if `start` is in it."""
        if self._last_mark < (found.end if found else start):
            return None
        self._code = self._code or Code(self._text, self._prose())
        return self._code if start in self._code else None

    def _prose(self) -> Iterator[tuple[int, int]]:
        """The spans of the text that are in no block, be it a readable or a broken one."""
        text, begun, at, failures = self._text, 0, 0, 0
        while failures < _MAX_FAILURES and (opener := self._openers.search(text, at)):
            start, at = opener.span()
            if self._may_open(start, text.startswith(self._parser.start, start), begins_line(text, start)):
                found = self._block(start)
                failures += not found
                if end := found.end if found else self._broken_end(start, at):
                    yield begun, start
                    begun = at = end
        yield begun, len(text)

    def _broken_end(self, start: int, after: int) -> int | None:
        """Where a block ends that cannot be read, if it begins as a call does and its end tag ends a line."""
        parser, text = self._parser, self._text
        if self._last_end < start or not parser.begins_a_call(text, start, self._schemas):
            return None
        end = self._after_attempt(after)
        closed = text.startswith(parser.end, end) and _LINE_END.match(text, end + len(parser.end))
        return end if closed else None

    def _mention_end(self, start: int, found: Found) -> int | None:
        """Where a series of blocks ends, if it is in the middle of a sentence, or in a Markdown quotation."""
        text, end = self._text, found.end
        before = line_before(text, start)
        if _QUOTATION.fullmatch(before) and text[start - 1] == " ":
            return end
        if _SENTENCE_END.search(before):
            return None
        while self._openers.match(text, after := skip(_SPACE, text, end)):
            if not (following := self._block(after)):
                return None
            end = following.end
        return end if _SENTENCE_GOES_ON.match(text, end) else None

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
