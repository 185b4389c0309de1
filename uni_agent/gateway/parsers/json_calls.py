"""The families that write arguments as JSON: Hermes, Llama, Mistral, Kimi, and DeepSeek V3 and V3.1."""

from __future__ import annotations

import re
from collections.abc import Iterable

from uni_agent import jsontext
from uni_agent.gateway.conversation import Call
from uni_agent.gateway.parsers.base import NAME, Found, Parser, Schemas, skip
from uni_agent.gateway.parsers.values import properties, read_object

_NAMED = re.compile(r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]{1,256})"\s*,\s*"')
_ANOTHER_KEY = re.compile(r'\s*,\s*"[^"]{1,256}"\s*:')
_LIST_START, _LIST_END = re.compile(r"\[\s*(?=\{)"), re.compile(r"\s*\]")


def read_named(text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
    """A call as one object: {"name": "f", "arguments": {...}}."""
    if not (found := read_object(text, at)):
        return None
    call, end = found
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        try:
            arguments = jsontext.loads(arguments)
        except ValueError:
            return None
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return None
    others = call.keys() - {"name", "arguments", "parameters", "type", "id"}
    has_object = "arguments" in call or "parameters" in call
    if (others and not has_object) or others & properties(schemas.get(name, {})).keys():
        return None  # some arguments stand outside their object, and the call would run without them
    return Call(name, arguments), end


class Hermes(Parser):
    """<tool_call>{"name": "f", "arguments": {...}}</tool_call>"""

    start, end = "<tool_call>", "</tool_call>"
    head = r"""\{\s*["']|<function"""
    needs_a_tag = True

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f'{{"name":{space}"{name}"' for name in names for space in ("", " ")]

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        return read_named(text, at, schemas)


class Llama(Parser):
    """{"name": "f", "parameters": {...}}, mostly with no tag. JSON that names no offered tool is an answer."""

    start = "<|python_tag|>"
    separator = r"\s*;?\s*"

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return ['{"', '{ "', "{\n"]

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        found = read_named(text, at, schemas)
        return found if found and found[0].name in schemas else None

    def begins_a_call(self, text: str, at: int, schemas: Schemas) -> bool:
        named = _NAMED.match(text, self._after_start(text, at))
        return bool(named and named[1] in schemas)


class Headed(Parser):
    """A header that names the tool, a JSON object, and a trailer."""

    header: str  # a pattern with the group `name`, and `id` if the model writes the call's id
    trailer = ""

    def __init__(self) -> None:
        super().__init__()
        self._header, self._trailer = re.compile(rf"{self.header}\s*(?=\{{)"), re.compile(self.trailer)

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        header = self._header.match(text, at)
        if not header or not (found := read_object(text, header.end())):
            return None
        if _ANOTHER_KEY.match(text, found[1]):
            return None  # the object was closed before its last argument
        return Call(header["name"], found[0], header.groupdict().get("id") or ""), skip(self._trailer, text, found[1])


def _optional(tag: str) -> str:
    """A pattern of a tag that may be dropped or doubled."""
    return rf"(?:\s*{re.escape(tag)}){{0,3}}"


class Mistral(Headed):
    """[TOOL_CALLS]f[ARGS]{...} for each call. Older models write one JSON list of calls after the tag."""

    start = "[TOOL_CALLS]"
    think = ("[THINK]", "[/THINK]")
    header = rf"(?P<name>{NAME})(?:\[CALL_ID\](?P<id>\w{{1,64}}))?{_optional('[ARGS]')}"
    head = rf"{NAME}[\[{{]|\[\s*\{{|\[ARGS\]"

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f"{name}[ARGS]" for name in names]

    def read_block(self, text: str, at: int, schemas: Schemas) -> Found | None:
        if not (opening := _LIST_START.match(text, self._after_start(text, at))):
            return super().read_block(text, at, schemas)
        listed = _ListedCalls().read_block(text, opening.end(), schemas)
        closing = listed and _LIST_END.match(text, listed.end)
        return Found(listed.calls, closing.end(), closed=True) if listed and closing else None


class _ListedCalls(Hermes):
    separator = r"\s*,\s*"


class Kimi(Headed):
    """The header is functions.f:0, which is also the id by which the call's result must name it."""

    start, end = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_start = "<|tool_call_begin|>"
    header = (
        rf"{_optional(call_start)}\s*(?P<id>(?:functions\.)?(?P<name>[\w./-]{{1,256}})(?::\d{{1,9}})?)"
        + _optional("<|tool_call_argument_begin|>")
    )
    trailer = _optional("<|tool_call_end|>")
    head = rf"{re.escape(call_start)}\s*{NAME}\s*[<{{]|functions\."

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [self.call_start]


def _deepseek(words: str) -> str:
    return "<\uff5c{}\uff5c>".format(words.replace(" ", "\u2581"))


class DeepSeekV31(Headed):
    start, end = _deepseek("tool calls begin"), _deepseek("tool calls end")
    call_start, name_end = _deepseek("tool call begin"), _deepseek("tool sep")
    header = rf"{_optional(call_start)}\s*(?P<name>{NAME}){_optional(name_end)}"
    trailer = _optional(_deepseek("tool call end"))
    head = rf"{call_start}{NAME}\s*[<{{]"

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [self.call_start]


class DeepSeekV3(DeepSeekV31):
    """V3 and R1 write the word "function" before the name, and a code fence around the JSON."""

    header = (
        rf"{_optional(DeepSeekV31.call_start)}\s*function{_optional(DeepSeekV31.name_end)}(?P<name>{NAME})"
        r"(?:\s*```(?:json)?)?"
    )
    trailer = rf"(?:\s*```)?{DeepSeekV31.trailer}"
