"""Kimi K3. Each tag is <|open|> or <|close|>, a name with attributes, and <|sep|>. Written as XML, a reply is

<think>...</think><response>...</response><tools><call tool="f" index="1">
<argument key="p" type="string">value</argument></call></tools></message>
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from uni_agent import jsontext
from uni_agent.gateway.conversation import Call, Json
from uni_agent.gateway.parsers.base import Schemas, any_of
from uni_agent.gateway.parsers.reader import Reader
from uni_agent.gateway.parsers.tags import Tagged

_OPEN, _CLOSE, _SEP = "<|open|>", "<|close|>", "<|sep|>"
_FRAMES = (f"{_OPEN}response{_SEP}", f"{_CLOSE}response{_SEP}", f"{_CLOSE}message{_SEP}")
_AROUND_CALLS = re.compile(rf"(?:{any_of(_FRAMES).pattern}){{1,4}}(?=\s*(?:<\|open\|>(?:tools|call)|\Z))")
_TOKEN = any_of((_OPEN, _CLOSE, _SEP))


class KimiK3(Tagged):
    start, end = f"{_OPEN}tools{_SEP}", f"{_CLOSE}tools{_SEP}"
    think = (f"{_OPEN}think{_SEP}", f"{_CLOSE}think{_SEP}")
    function = r'<\|open\|>call tool="(?P<name>[^<>\n"]{1,256})"(?: index="\d{1,9}")?<\|sep\|>'
    parameter = r'<\|open\|>argument key="(?P<key>[^\n"]{1,256})"(?: type="(?P<type>\w{1,16})")?<\|sep\|>'
    function_end, parameter_end = r"<\|close\|>call<\|sep\|>", r"<\|close\|>argument<\|sep\|>"
    element = r"<\|open\|>argument"

    def reader(self, tools: list[Json], thinking: bool, stop: Sequence[str] = ()) -> Reader:
        return KimiK3Reader(self, tools, thinking, stop)

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f'{_OPEN}call tool="{name}"' for name in names]

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        if not (found := super().read_call(text, at, schemas)):
            return None
        given = found[0].parsed()
        if any(isinstance(value, str) and _TOKEN.search(value) for value in given.values()):
            return None  # these are control tokens, so one in a value is what is left of a tag
        arguments = {key.replace("&quot;", '"').replace("&amp;", "&"): value for key, value in given.items()}
        return Call(found[0].name, arguments), found[1]

    def value(self, text: str, parameter: re.Match[str], schema: Json) -> Any:
        kind = parameter.groupdict().get("type")
        if kind not in (None, "string"):
            with contextlib.suppress(ValueError):
                return jsontext.loads(text)
        return text if kind == "string" else super().value(text, parameter, schema)


class KimiK3Reader(Reader):
    """Leaves out the tags around the answer and the message."""

    _frames = _FRAMES

    def _read(self, text: str, at: int) -> list[str | Call]:
        return super()._read(text[:at] + _AROUND_CALLS.sub("", text[at:]), at)
