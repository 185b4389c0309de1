"""Splits a reply's text into reasoning, answer and calls. The result does not depend on how the text was chunked.

Reasoning and text are given out as they come. From the first thing that may be a call, the rest of the reply is held,
and is read once it is whole: no client gets a call sooner than that anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from uni_agent.gateway.conversation import Call, Event, Json, TextDelta
from uni_agent.gateway.parsers.answer import Answer
from uni_agent.gateway.parsers.base import Parser, any_of

_STEP = 16_384  # characters read at a time, since each marker that is found copies the rest


class Markers:
    """Texts to look for in a stream."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.pattern = any_of(texts)
        self._beginnings = {text[:size] for text in texts for size in range(1, len(text))}
        self._first = any_of({text[0] for text in texts})
        self._longest = max(map(len, texts), default=0)

    def search(self, text: str, finished: bool) -> tuple[int, str]:
        """Where the first marker begins, and which it is. If there is none yet, how much of `text` is free of one."""
        found = self.pattern.search(text)
        until = found.start() if found else len(text)
        if not finished:
            for first in self._first.finditer(text, max(0, len(text) - self._longest), until + 1):
                if text[first.start() :] in self._beginnings:
                    return first.start(), ""
        return until, found[0] if found else ""


@functools.lru_cache(maxsize=256)
def markers(*texts: str) -> Markers:
    return Markers([text for text in texts if text])


class Reader:
    _frames: tuple[str, ...] = ()  # tags that are no part of the text

    def __init__(self, parser: Parser, tools: list[Json], thinking: bool, stop: Sequence[str] = ()) -> None:
        """`thinking` says that the prompt has opened the reasoning."""
        self.stop_text: str | None = None
        self.reasoning_end = self.stop_end = 0  # in characters from the start of the reply, once they are known
        self.unreadable = 0  # calls that the model tried to make, and that cannot be read
        self._parser = parser
        self._schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._openers = (parser.start, *parser.bare_openers(self._schemas)) if tools else ()
        self._stop = stop
        self._state: Callable[[], bool] = self._reasoning if thinking else self._opening
        self._length = 0
        self._buffer = ""
        self._space = ""  # trailing white space, held back because it is dropped before a call or </think>
        self._trim = thinking  # whether leading newlines are dropped
        self._thoughts: list[str] = []
        self._answer: list[str] = []
        self._held_from = 0  # the length of the answer that has been given out
        self._events: list[Event] = []
        self._answered = self._after_call = self._in_call = self._finished = self._cut = False

    @property
    def reasoning(self) -> bool:
        return self._state == self._reasoning

    def feed(self, text: str) -> list[Event]:
        for at in range(0, len(text) or 1, _STEP):
            self._buffer += (piece := text[at : at + _STEP])
            self._length += len(piece)
            while self.stop_text is None and self._state():
                pass
        events, self._events = self._events, []
        return events

    def finish(self, cut: bool) -> list[Event]:
        """Return the events that were held back. `cut` says that the reply reached its token limit."""
        self._finished, self._cut = True, cut and self.stop_text is None
        self._events = self.feed("")
        if self._state == self._held:
            for piece in self._read("".join(self._answer), self._held_from):
                if isinstance(piece, str):
                    self._emit(piece)
                else:
                    self._emit_call(piece)
        elif self._openers:
            self.unreadable += self._parser.is_headless("".join(self._answer))
        if self._space and not (self.reasoning or self._after_call or (self._cut and self._state == self._held)):
            self._events.append(TextDelta("text", self._space))
        if self._thoughts and self._openers and not (self._answered or cut):
            # The model called a tool from inside its reasoning and then wrote nothing more: the call is what it meant.
            self._events += [piece for piece in self._read("".join(self._thoughts), 0) if isinstance(piece, Call)]
        return self._events

    def _read(self, text: str, at: int) -> list[str | Call]:
        answer = Answer(self._parser, self._schemas, markers(*self._openers).pattern, text, self._cut)
        pieces = list(answer.pieces(at))
        texts = [text[:at] + str(pieces[0]), *(piece for piece in pieces[1:] if isinstance(piece, str))]
        self.unreadable += answer.unreadable or sum(map(self._parser.is_headless, texts))
        return pieces

    def _take_until(self, *texts: str) -> tuple[str, str]:
        """Take the buffer up to the first of these markers, and the marker, which is "" if none has come."""
        at, marker = markers(*texts).search(self._buffer, self._finished)
        taken, self._buffer = self._buffer[:at], self._buffer[at + len(marker) :]
        return taken, marker

    def _position(self) -> int:
        return self._length - len(self._buffer)

    def _emit(self, text: str) -> None:
        if self._trim:
            text = text.lstrip("\n")
            self._trim = not text
        reasoning = self.reasoning
        stripped = text.rstrip("\n") if reasoning else text.rstrip()
        if not stripped:
            self._space += text
            return
        piece, self._space = self._space + stripped, text[len(stripped) :]
        self._events.append(TextDelta("reasoning" if reasoning else "text", piece))
        if reasoning:
            self._thoughts.append(piece)
        else:
            self._answered, self._after_call = True, False

    def _emit_call(self, call: Call) -> None:
        self._events.append(call)
        self._space, self._trim = "", False
        self._answered = self._after_call = True

    def _opening(self) -> bool:
        head, (think, thought) = self._buffer.lstrip(), self._parser.think
        if head.startswith(think):
            self._buffer, self._state, self._trim = head[len(think) :], self._reasoning, True
        elif head.startswith(thought):  # MiniMax M3 begins so when it skips the reasoning
            self._buffer, self._state, self._trim = head[len(thought) :], self._text, True
        elif (think.startswith(head) or thought.startswith(head)) and not self._finished:
            return False
        else:
            self._state = self._text
        return True

    def _reasoning(self) -> bool:
        text, marker = self._take_until(self._parser.think[1])
        self._emit(text)
        if marker:
            self._state, self._space, self._trim, self.reasoning_end = self._text, "", True, self._position()
        return bool(marker)

    def _text(self) -> bool:
        text, marker = self._take_until(*self._stop, *self._openers, *self._frames)
        self._emit(text)
        self._answer.append(text)
        self._held_from += len(text)
        if marker in self._stop:
            self.stop_text, self.stop_end = marker, self._position()
        elif marker and marker not in self._frames:
            self._state, self._in_call = self._held, True
            self._answer.append(marker)
        return bool(marker)

    def _held(self) -> bool:
        """A stop text counts only outside a call."""
        sought = () if not self._stop else (self._parser.end,) if self._in_call else (*self._stop, *self._openers)
        text, marker = self._take_until(*sought)
        self._answer.append(text)
        if marker in self._stop and not self._in_call:
            self.stop_text, self.stop_end = marker, self._position()
        elif marker:
            self._answer.append(marker)
            self._in_call = not self._in_call
        return bool(marker)
