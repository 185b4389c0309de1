"""Splits a reply's text into reasoning, answer and calls. The result does not depend on how the text was chunked."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from uni_agent.gateway.conversation import Call, Event, Json, TextDelta
from uni_agent.gateway.parsers import ToolParser

THINK, THINK_END = "<think>", "</think>"
_MAX_ENDS = 8  # end markers tried for one call, since an argument may hold that text
_MAX_MALFORMED = 64  # after so many, the rest of the reply is text


class Reader:
    def __init__(self, parser: ToolParser, tools: list[Json], thinking: bool, stop: Sequence[str] = ()) -> None:
        self.stop_text: str | None = None
        self.reasoning_end = self.stop_end = 0  # in characters from the start of the reply, once they are known
        self._length = 0
        self._parser = parser
        self._tools = tools
        self._stop = stop
        self._markers = [*stop, parser.start] if tools else [*stop]
        self._state: Callable[[], bool] = self._reasoning if thinking else self._opening
        self._buffer = ""
        self._space = ""  # trailing white space, held back because it is dropped before a call or </think>
        self._trim = thinking  # whether leading newlines are dropped
        self._reasoning_parts: list[str] = []
        self._events: list[Event] = []
        self._answered = self._after_call = self._finished = self._cut = False
        self._searched = self._ends = self._malformed = 0

    @property
    def reasoning(self) -> bool:
        return self._state == self._reasoning

    def feed(self, text: str) -> list[Event]:
        self._buffer += text
        self._length += len(text)
        while self.stop_text is None and self._state():
            pass
        events, self._events = self._events, []
        return events

    def finish(self, cut: bool) -> list[Event]:
        """Return the events that were held back. `cut` says that the reply reached its token limit."""
        self._finished, self._cut = True, cut
        events = self.feed("")
        if self._space and self._state == self._text and not self._after_call:
            events.append(TextDelta("text", self._space))
        if self._reasoning_parts and not (self._answered or cut):
            # The model called a tool from inside its reasoning and then wrote nothing more: the call is what it meant.
            inner = Reader(self._parser, self._tools, thinking=False)
            inner._state = inner._text
            found = inner.feed("".join(self._reasoning_parts)) + inner.finish(cut=False)
            events += [event for event in found if isinstance(event, Call)]
        return events

    def _take(self, size: int, skip: int = 0) -> str:
        taken, self._buffer = self._buffer[:size], self._buffer[size + skip :]
        return taken

    def _safe_length(self, markers: Sequence[str]) -> int:
        """How much of the buffer cannot be the beginning of a marker."""
        safe = len(self._buffer)
        for marker in () if self._finished else markers:
            at = self._buffer.find(marker[0], max(0, len(self._buffer) - len(marker) + 1))
            while at >= 0 and not marker.startswith(self._buffer[at:]):
                at = self._buffer.find(marker[0], at + 1)
            safe = min(safe, at) if at >= 0 else safe
        return safe

    def _emit(self, text: str) -> None:
        if self._trim:
            text = text.lstrip("\n")
            self._trim = not text
        stripped = text.rstrip("\n") if self.reasoning else text.rstrip()
        if not stripped:
            self._space += text
            return
        piece, self._space = self._space + stripped, text[len(stripped) :]
        self._events.append(TextDelta("reasoning" if self.reasoning else "text", piece))
        if self.reasoning:
            self._reasoning_parts.append(piece)
        else:
            self._answered, self._after_call = True, False

    def _opening(self) -> bool:
        head = self._buffer.lstrip()
        if head.startswith(THINK):
            self._buffer, self._state, self._trim = head[len(THINK) :], self._reasoning, True
        elif THINK.startswith(head) and not self._finished:
            return False
        else:
            self._state = self._text
        return True

    def _reasoning(self) -> bool:
        at = self._buffer.find(THINK_END)
        if at < 0:
            self._emit(self._take(self._safe_length([THINK_END])))
            return False
        self._emit(self._take(at, len(THINK_END)))
        self.reasoning_end = self._length - len(self._buffer)
        self._state, self._space, self._trim = self._text, "", True
        return True

    def _text(self) -> bool:
        found = [(at + len(marker), at, marker) for marker in self._markers if (at := self._buffer.find(marker)) >= 0]
        if not found:
            self._emit(self._take(self._safe_length(self._markers)))
            return False
        _, at, marker = min(found)  # the one that was complete first
        self._emit(self._take(at, len(marker)))
        if marker in self._stop:
            self.stop_text, self.stop_end = marker, self._length - len(self._buffer)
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
        if self._ends < _MAX_ENDS and not self._finished:
            self._searched = max(self._searched, len(self._buffer) - len(end) + 1)
            return False
        if self._cut and not self._ends:
            return False  # a call that was cut off is dropped
        self._emit(self._parser.start)  # malformed: it stays visible, and what follows it is read again
        self._state, self._malformed = self._text, self._malformed + 1
        if self._malformed == _MAX_MALFORMED:
            self._markers = [*self._stop]
        return True
