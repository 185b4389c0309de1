"""gpt-oss. A reply is a series of messages, and each one's header says whether it is reasoning, text or a call:

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{...}
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from uni_agent.gateway.conversation import Call, Json
from uni_agent.gateway.parsers.base import Parser, skip
from uni_agent.gateway.parsers.reader import Reader
from uni_agent.gateway.parsers.values import read_object

_MESSAGE, _CHANNEL, _START = "<|message|>", "<|channel|>", "<|start|>"
_ENDS = ("<|end|>", "<|call|>", _START, _CHANNEL)  # the last two, if a tag was dropped
_HEADER_STARTS: tuple[str, ...] = (_START, _CHANNEL, _MESSAGE, "<|constrain|>", "<|end|>", "<|call|>", "to=")
_HEADER_STARTS += ("commentary to=", "commentary<|", "analysis<|", "final<|")  # if <|channel|> was dropped
_RECIPIENT = re.compile(r"(?<![^\s>])to=(?!assistant\b|user\b)(?:functions\.)?([\w.:/-]{1,256})")
_PLAIN_HEADER = re.compile(r"(?:\s*<\|\w+\|>|\s*(?:assistant|analysis|commentary|final))*+")
_BEFORE_JSON = re.compile(r"(?:\s*<\|message\|>)*+\s*")
_SPACE = re.compile(r"\s*")
_LONGEST_HEADER = 512
_MAX_CALLS = 128


class Harmony(Parser):
    start = _CHANNEL
    think = (f"{_CHANNEL}analysis{_MESSAGE}", "<|end|>")

    def reader(self, tools: list[Json], thinking: bool, stop: Sequence[str] = ()) -> Reader:
        return HarmonyReader(self, tools, thinking, stop)


class HarmonyReader(Reader):
    def __init__(self, parser: Parser, tools: list[Json], thinking: bool, stop: Sequence[str]) -> None:
        super().__init__(parser, tools, thinking, stop)
        self._openers = ()
        self._name = ""  # of the tool that the message is for
        self._calls = 0

    def _opening(self) -> bool:
        """Read a header."""
        head = self._buffer[: _LONGEST_HEADER + len(_MESSAGE)]
        begun = head.lstrip()
        if not any(begun.startswith(each) or each.startswith(begun) for each in _HEADER_STARTS):
            self._state = self._text
            return True
        ends = [at for mark in (_MESSAGE, "{") if (at := head.find(mark)) >= 0]
        if not ends and len(head) == len(self._buffer) and not self._finished:
            return False
        header = head[: min(ends, default=None)]
        recipient = _RECIPIENT.search(header)
        if recipient and self._schemas and self._calls < _MAX_CALLS:
            self._state, self._name, self._buffer = self._call, recipient[1], self._buffer[len(header) :]
            return True
        tagged = self._buffer.startswith(_MESSAGE, len(header))
        self._buffer = self._buffer[len(header) + len(_MESSAGE) if tagged else skip(_PLAIN_HEADER, header, 0) :]
        thinks = "analysis" in header[: skip(_PLAIN_HEADER, header, 0)]
        self._state, self._space = self._reasoning if thinks else self._text, ""
        follows = self._thoughts if thinks else self._answered and not self._after_call
        if follows and (tagged or self._buffer):
            self._space = "\n"  # between two messages of one kind
        return bool(self._buffer)

    def _reasoning(self) -> bool:
        text, marker = self._take_until(*_ENDS)
        self._emit(text)
        if marker:
            self.reasoning_end = self.reasoning_end or self._position()
            self._end_message(marker)
        return bool(marker)

    def _text(self) -> bool:
        text, marker = self._take_until(*self._stop, *_ENDS)
        self._emit(text)
        if marker in self._stop:
            self.stop_text, self.stop_end = marker, self._position()
        elif marker:
            self._end_message(marker)
        return bool(marker)

    def _end_message(self, marker: str) -> None:
        self._state, self._space = self._opening, ""
        if marker in (_START, _CHANNEL):
            self._buffer = marker + self._buffer

    def _call(self) -> bool:
        if not self._finished:
            return False
        self._calls += 1
        self._buffer = self._buffer[skip(_BEFORE_JSON, self._buffer, 0) :]
        found = read_object(self._buffer, 0)
        after = skip(_SPACE, self._buffer, found[1]) if found else 0
        self._state = self._text
        if found and (after == len(self._buffer) or self._buffer.startswith(_ENDS, after)):
            self._emit_call(Call(self._name, found[0]))
            self._buffer = self._buffer[after:]
        elif self._cut:
            self._buffer = ""  # a call that was cut off is dropped
        else:
            self.unreadable += 1
        return True
