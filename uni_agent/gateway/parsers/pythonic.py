"""The families that write calls as Python does, f(text="a string", n=2): OLMo 3, LFM2 and Llama 4."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Iterable

from uni_agent import jsontext
from uni_agent.gateway.conversation import Call
from uni_agent.gateway.parsers.base import Found, Parser, Schemas, skip
from uni_agent.gateway.parsers.values import UNREADABLE, WORDS, without_conflicts

_FUNCTION = re.compile(r"([\w.-]{1,256})\(")
_KEY = re.compile(r"[\s,]*+([^\s=,()'\"]{1,256})\s*=\s*")
_CALL_END = re.compile(r"[\s,]*+\)")
_STRING = "|".join(rf"{q}(?:[^{q[0]}\\]++|\\.|(?!{q}){q[0]})*+{q}" for q in ('"""', "'''", '"', "'"))
_PIECE = re.compile(rf"(?P<string>{_STRING})|(?P<word>[A-Za-z]++)|[^'\"]", re.DOTALL)
_LIST_START, _LIST_END = re.compile(r"\[\s*"), re.compile(r"[\s,]*+\]")


class Olmo3(Parser):
    """One call on each line."""

    start, end = "<function_calls>", "</function_calls>"
    head = rf"\[?\s*{_FUNCTION.pattern}"
    separator = r"[\s,]*"
    needs_a_tag = True

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f"{name}(" for name in names]

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        if not (function := _FUNCTION.match(text, at)):
            return None
        pairs, at = [], function.end()
        try:
            while key := _KEY.match(text, at):
                source, at = _value(text, key.end())
                with warnings.catch_warnings(action="ignore"):
                    pairs.append((key[1], jsontext.loads(json.dumps(ast.literal_eval(source)))))
            arguments = without_conflicts(pairs)
        except UNREADABLE:
            return None
        end = _CALL_END.match(text, at)
        return end and (Call(function[1], arguments), end.end())


def _value(text: str, at: int) -> tuple[str, int]:
    """The value that begins at `at`, as a Python literal, and where it ends. Models mix in JSON's words, and write
    line breaks inside strings."""
    pieces, depth = [], 0
    while (piece := _PIECE.match(text, at)) and (depth or piece[0] not in (",", ")")):
        at = piece.end()
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
        if not 0 <= depth <= jsontext.MAX_DEPTH:
            raise ValueError("its brackets do not match")
        if piece["word"] and piece[0].lower() in WORDS:
            pieces.append(repr(WORDS[piece[0].lower()]))
        else:
            pieces.append(piece[0].replace("\n", "\\n").replace("\r", "\\r") if piece["string"] else piece[0])
    return "".join(pieces), at


class Lfm2(Olmo3):
    """A list of calls."""

    start, end = "<|tool_call_start|>", "<|tool_call_end|>"

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f"[{name}(" for name in names]

    def read_block(self, text: str, at: int, schemas: Schemas) -> Found | None:
        found = super().read_block(text, skip(_LIST_START, text, self._after_start(text, at)), schemas)
        if not found or found.closed:
            return found
        if not (bracket := _LIST_END.match(text, found.end)):
            return None
        end = skip(self._closing, text, bracket.end())
        return Found(found.calls, end, closed=end > bracket.end())


class Llama4(Lfm2):
    """A list of calls, mostly with no tag."""

    start, end = "<|python_start|>", "<|python_end|>"
    needs_a_tag = False
