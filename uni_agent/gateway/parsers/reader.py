"""Splits a reply's text into reasoning, answer and calls. The result does not depend on how the text was chunked."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from uni_agent.gateway.conversation import Call, Event, Json, Piece
from uni_agent.gateway.parsers import ToolParser

THINK, THINK_END = "<think>", "</think>"
_MAX_ENDS = 8  # end marks tried for one call, since an argument may hold that text
_MAX_MALFORMED = 64  # after so many, the rest of the reply is text


class Reader:
    def __init__(self, parser: ToolParser, tools: list[Json], thinking: bool, stop: Sequence[str] = ()) -> None:
        self.stop_text: str | None = None
        self._parser = parser
        self._tools = tools
        self._stop = stop
        self._marks = [*stop, parser.start] if tools else [*stop]
        self._state: Callable[[], bool] = self._reasoning if thinking else self._opening
        self._buffer = ""
        self._space = ""  # white space that waits: before a call or </think> it is only framing
        self._trim = thinking  # whether newlines here are framing
        self._thought: list[str] = []
        self._events: list[Event] = []
        self._answered = self._after_call = self._last = self._cut = False
        self._searched = self._ends = self._malformed = 0

    @property
    def reasoning(self) -> bool:
        return self._state == self._reasoning

    @property
    def answering(self) -> bool:
        return self._state not in (self._opening, self._reasoning)

    def feed(self, text: str) -> list[Event]:
        self._buffer += text
        while self.stop_text is None and self._state():
            pass
        events, self._events = self._events, []
        return events

    def finish(self, cut: bool) -> list[Event]:
        """The events that were held back. `cut` says that the reply ran out of tokens."""
        self._last, self._cut = True, cut
        events = self.feed("")
        if self._space and self._state == self._text and not self._after_call:
            events.append(Piece("text", self._space))
        if self._thought and not (self._answered or cut):
            # The model called a tool from inside its reasoning and then said nothing: the call is what it meant.
            inner = Reader(self._parser, self._tools, thinking=False)
            inner._state = inner._text
            found = inner.feed("".join(self._thought)) + inner.finish(cut=False)
            events += [event for event in found if isinstance(event, Call)]
        return events

    def _take(self, size: int, skip: int = 0) -> str:
        taken, self._buffer = self._buffer[:size], self._buffer[size + skip :]
        return taken

    def _safe(self, marks: Sequence[str]) -> int:
        """How much of the buffer cannot be the beginning of a mark."""
        safe = len(self._buffer)
        for mark in () if self._last else marks:
            at = self._buffer.find(mark[0], max(0, len(self._buffer) - len(mark) + 1))
            while at >= 0 and not mark.startswith(self._buffer[at:]):
                at = self._buffer.find(mark[0], at + 1)
            safe = min(safe, at) if at >= 0 else safe
        return safe

    def _say(self, text: str) -> None:
        if self._trim:
            text = text.lstrip("\n")
            self._trim = not text
        solid = text.rstrip("\n") if self.reasoning else text.rstrip()
        if not solid:
            self._space += text
            return
        said, self._space = self._space + solid, text[len(solid) :]
        self._events.append(Piece("reasoning" if self.reasoning else "text", said))
        if self.reasoning:
            self._thought.append(said)
        else:
            self._answered, self._after_call = True, False

    def _opening(self) -> bool:
        head = self._buffer.lstrip()
        if head.startswith(THINK):
            self._buffer, self._state, self._trim = head[len(THINK) :], self._reasoning, True
        elif THINK.startswith(head) and not self._last:
            return False
        else:
            self._state = self._text
        return True

    def _reasoning(self) -> bool:
        at = self._buffer.find(THINK_END)
        if at < 0:
            self._say(self._take(self._safe([THINK_END])))
            return False
        self._say(self._take(at, len(THINK_END)))
        self._state, self._space, self._trim = self._text, "", True
        return True

    def _text(self) -> bool:
        found = [(at + len(mark), at, mark) for mark in self._marks if (at := self._buffer.find(mark)) >= 0]
        if not found:
            self._say(self._take(self._safe(self._marks)))
            return False
        _, at, mark = min(found)  # the one that was complete first
        self._say(self._take(at, len(mark)))
        if mark in self._stop:
            self.stop_text = mark
        else:
            self._state, self._searched, self._ends = self._call, 0, 0
        return True

    def _call(self) -> bool:
        end = self._parser.end
        while self._ends < _MAX_ENDS and (at := self._buffer.find(end, self._searched)) >= 0:
            schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self._tools}
            if calls := self._parser.parse(self._buffer[:at], schemas):
                self._take(at, len(end))
                self._events += calls
                self._state, self._space, self._trim = self._text, "", False
                self._answered = self._after_call = True
                return True
            self._searched, self._ends = at + len(end), self._ends + 1
        if self._ends < _MAX_ENDS and not self._last:
            self._searched = max(self._searched, len(self._buffer) - len(end) + 1)
            return False
        if self._cut and not self._ends:
            return False  # half a call is not returned
        self._say(self._parser.start)  # malformed: it stays visible, and what follows it is read again
        self._state, self._malformed = self._text, self._malformed + 1
        if self._malformed == _MAX_MALFORMED:
            self._marks = [*self._stop]
        return True
