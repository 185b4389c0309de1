"""Gemma 4: <|tool_call>call:f{text:<|"|>a string<|"|>,n:2}<tool_call|>."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from uni_agent.gateway.conversation import Call
from uni_agent.gateway.parsers.base import NAME, Parser, Schemas
from uni_agent.gateway.parsers.values import WORDS, read_object

_QUOTE = '<|"|>'
_HEADER = re.compile(rf"(?:call:)?({NAME})(?=\{{)")
_PIECE = re.compile(
    r'\s*+(?:(?P<quote><\|"\|>)|(?P<mark>[][{},:])|(?P<json>"(?:[^"\\]++|\\.)*+")|(?P<word>[^][{},:<"]++))', re.DOTALL
)
_STRING_END = re.compile(r'<\|"\|>(?=\s*[]},:])')
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?")


class Gemma4(Parser):
    start, end = "<|tool_call>", "<tool_call|>"
    think = ("<|channel>thought", "<channel|>")
    head = rf"call:|{NAME}\{{"

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f"call:{name}{{" for name in names]

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        header = _HEADER.match(text, at)
        if not header or not (found := _as_json(text, header.end())):
            return None
        arguments = read_object(found[0], 0)
        return arguments and (Call(header[1], arguments[0]), found[1])


def _as_json(text: str, at: int) -> tuple[str, int] | None:
    """The object that begins at `at`, rewritten as JSON, and where it ends."""
    pieces, depth = [], 0
    while piece := _PIECE.match(text, at):
        at = piece.end()
        if piece["quote"]:
            end = _STRING_END.search(text, at)
            if not end or _QUOTE in (string := text[at : end.start()].removeprefix(_QUOTE).removesuffix(_QUOTE)):
                return None  # a quote was dropped, so where the string ends is not known
            pieces.append(json.dumps(string))
            at = end.end()
        elif piece["word"]:
            pieces.append(_word(piece["word"].strip(), is_key=text.startswith(":", at)))
        else:
            pieces.append(piece[0])
            depth += (piece["mark"] in ("{", "[")) - (piece["mark"] in ("}", "]"))
            if not depth:
                return "".join(pieces), at
    return None


def _word(word: str, is_key: bool) -> str:
    if not is_key and _NUMBER.fullmatch(word):
        return word
    return json.dumps(word if is_key else WORDS.get(word.lower(), word))
