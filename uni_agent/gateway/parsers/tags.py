"""The families that write each argument between tags, with no escaping: Qwen3-Coder, GLM, DeepSeek and MiniMax."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from typing import Any

from uni_agent import jsontext
from uni_agent.gateway.conversation import Call, Json
from uni_agent.gateway.parsers import values
from uni_agent.gateway.parsers.base import NAME, Parser, Schemas

_MAX_UNCLOSED = 8  # tags inside a value, after which the search for their closing tags is given up
_WORD = r"[^<>\n]{1,256}"
_MISSPELT_END = re.compile(r"</(?P<word>\w{1,64})[^<>\n]{0,64}+>?\s*\Z")
_QUOTED = r"""["']?(?P<{}>[^<>\n"']{{1,256}})["']?"""


class Tagged(Parser):
    """The attributes are patterns."""

    function: str  # opens a call, and has the group `name`
    function_end: str
    parameter: str  # opens a value, and has the group `key`
    parameter_end: str
    loose_parameter = ""  # a wider form of `parameter`, for where one is expected
    nested = ""  # shows that another call opens, if `function` does not

    def __init__(self) -> None:
        self.head = self.head if self.nested else self.function
        super().__init__()
        start, end, nested = re.escape(self.start), re.escape(self.end), _unnamed(self.nested or self.function)
        done = rf"{self.function_end}(?:\s*{self.function_end}){{0,3}}"
        after_call = rf"\s*(?:{end}|{start}|{nested}|\Z)"
        parameter = self.loose_parameter or self.parameter
        after_value = rf"(?={after_call}|\s*(?:{_unnamed(parameter)}|{self.function_end}))"
        self._function = re.compile(rf"(?P<tag>{self.function})(?:\s*(?P=tag)(?<=>))?")
        self._parameter = re.compile(rf"\s*(?P<tag>{parameter})(?:\s*(?P=tag))?")
        self._call_end = re.compile(rf"(?=\s*{end})|\s*{done}|(?={after_call})")
        self._stray_parameter = re.compile(rf"(?:\s*(?:{self.function_end}|{end})){{0,8}}\s*{self.parameter}")
        self._misspelt_parameter = re.compile(
            rf"{self.parameter_end}\s*+(?!{_unnamed(self.parameter)})<(?:[^<>\n=]{{1,32}}=[\"']?)?(?P<key>\w{{1,64}})"
        )
        self._after_call = re.compile(after_call)
        self._after_value = re.compile(after_value)
        self._after_doubled = re.compile(rf"(?:\s*{self.parameter_end}){{0,3}}{after_value}")
        self._tags = re.compile(
            rf"(?P<open>{self.parameter})|(?P<close>{self.parameter_end})|(?P<call>{nested})"
            rf"|(?P<done>{done}(?:\s*{end})?|{end})"
        )

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        function = self._function.match(text, at)
        if not function or not (name := function["name"].strip()):
            return None
        schema, at = schemas.get(name, {}), function.end()
        arguments: Json = {}
        written: dict[str, str] = {}
        while parameter := self._parameter.match(text, at):
            key = parameter["key"].strip()
            if not (ends := self._value_end(text, parameter.end(), values.properties(schema).keys() - {key})):
                return None
            value, at = text[parameter.end() : ends[0]], ends[1]
            if ends[0] == at:
                value = _without_misspelt_end(value, key)
            if written.get(key, "").strip() not in ("", value.strip()):
                return None  # two values for one key
            written[key] = value
            arguments[key] = self.value(self.trim(value, closed=ends[0] < at), parameter, schema)
        end = self._call_end.match(text, at)
        if not end or self._stray_parameter.match(text, at):
            return None  # if it was closed before its last parameter, it must not run without that one
        swallowed = {tag["key"] for value in written.values() for tag in self._misspelt_parameter.finditer(value)}
        if swallowed & (values.properties(schema).keys() - arguments.keys()):
            return None
        return Call(name, arguments), end.end()

    def trim(self, text: str, closed: bool) -> str:
        return text if closed else text.removesuffix("\n")

    def value(self, text: str, parameter: re.Match[str], schema: Json) -> Any:
        return values.by_schema(text, parameter["key"].strip(), schema)

    def _value_end(self, text: str, start: int, keys: Container[str]) -> tuple[int, int] | None:
        """Where a value ends, and where its closing tag does.

        A value may itself hold tags, even whole calls, so its closing tag is the first that closes nothing inside it
        and that the rest of a call follows. If there is none, a tag was dropped, and the first likely end is taken."""
        on_own_lines = text.startswith("\n", start)
        likely: tuple[int, int] | None = None
        open_values = open_calls = 0
        call_ended = False
        for tag in self._tags.finditer(text, start):
            at, kind = tag.start(), tag.lastgroup
            begins_line = text[at - 1] == "\n"
            if kind == "close":
                may_be_doubled = begins_line or not on_own_lines
                after = (self._after_doubled if may_be_doubled else self._after_value).match(text, tag.end())
                if after and not open_values:
                    return at, after.end()
                likely = likely or ((at, after.end()) if after and not open_calls else None)
                open_values = max(open_values - 1, 0)
            elif kind == "open":
                if not open_calls and (begins_line or (not on_own_lines and tag["key"].strip() in keys)):
                    likely = likely or (at, at)
                open_values += 1
            elif kind == "call":
                open_calls += 1
            elif open_calls:
                open_calls -= 1
            elif tag[0].endswith(self.end) or self._after_call.match(text, tag.end()):
                if likely and not call_ended:
                    break
                likely, call_ended = likely or (at, at), True
            if (call_ended and open_calls) or (likely and open_values + open_calls > _MAX_UNCLOSED):
                break
        return likely


def _without_misspelt_end(value: str, key: str) -> str:
    """Where a value lacks its closing tag, the model may have written another, such as </command> or </parameters>."""
    tag = _MISSPELT_END.search(value)
    if tag and (tag["word"] == key or tag["word"].startswith(("param", "arg_"))) and f"<{tag['word']}" not in value:
        return value[: tag.start()]
    return value


def _unnamed(pattern: str) -> str:
    return re.sub(r"\?P<\w+>", "?:", pattern)


class Qwen3Coder(Tagged):
    """<tool_call><function=f><parameter=p>value</parameter></function></tool_call>"""

    start, end = "<tool_call>", "</tool_call>"
    function, function_end = rf"<function=(?P<name>{_WORD})>", "</function/?>"
    parameter, parameter_end = rf"<parameter=(?P<key>{_WORD})>", "</parameter/?>"

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f"<function={name}>" for name in names]

    def begins_a_call(self, text: str, at: int, schemas: Schemas) -> bool:
        return text.startswith(("<function", "<parameter", '{"'), self._after_start(text, at))

    def trim(self, text: str, closed: bool) -> str:
        return text.removeprefix("\n").removesuffix("\n")


class Glm(Tagged):
    """<tool_call>f<arg_key>p</arg_key><arg_value>value</arg_value></tool_call>"""

    start, end = "<tool_call>", "</tool_call>"
    function, function_end, nested = f"(?P<name>{NAME})", end, start
    parameter = (
        rf"(?:<arg_key>\n?){{1,2}}(?P<key>{_WORD})"
        r"(?:(?:\n?</arg_key>){0,2}\s*+<arg_value>(?:\n?<arg_value>)?|</arg_key>(?:\n?</arg_key>)?\n?)"
    )
    loose_parameter = parameter.replace(r"(?:<arg_key>\n?){1,2}", r"(?:(?:<arg_key>\n?){1,2}|(?=\w{1,64}</arg_key>))")
    parameter_end = "</arg_value/?>"
    head = rf"{NAME}(?:\s*</?arg_|\n|[({{])|\{{|\w{{1,256}}</tool_call>\s*\Z"

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f"{name}{space}<arg_key>" for name in names for space in ("", "\n")]

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        found = super().read_call(text, at, schemas)
        # In "between <tool_call> and </tool_call>", no tool called "and" is meant.
        return found if found and (found[0].arguments or found[0].name in schemas) else None


class MiniMax(Tagged):
    """<minimax:tool_call><invoke name="f"><parameter name="p">value</parameter></invoke></minimax:tool_call>"""

    start, end = "<minimax:tool_call>", "</minimax:tool_call>"
    function, function_end = f"<invoke name={_QUOTED.format('name')}>", "</invoke/?>"
    parameter, parameter_end = f"<parameter name={_QUOTED.format('key')}>", "</parameter/?>"

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f'<invoke name="{name}">' for name in names]


class DeepSeekV4(Tagged):
    """As MiniMax's, with a mark in each tag, and an attribute that says whether a value is a string or JSON."""

    mark, block = "\uff5cDSML\uff5c", "tool_calls"

    def __init__(self) -> None:
        mark = self.mark
        self.start, self.end = f"<{mark}{self.block}>", f"</{mark}{self.block}>"
        self.function, self.function_end = f"<{mark}invoke name={_QUOTED.format('name')}>", f"</{mark}invoke/?>"
        self.parameter = f'<{mark}parameter name={_QUOTED.format("key")}(?: string="(?P<string>true|false)")?>'
        self.parameter_end = f"</{mark}parameter/?>"
        super().__init__()

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f'<{self.mark}invoke name="{name}">' for name in names]

    def value(self, text: str, parameter: re.Match[str], schema: Json) -> Any:
        if parameter["string"] == "false":
            try:
                return jsontext.loads(text)
            except ValueError:
                pass
        return text if parameter["string"] == "true" else super().value(text, parameter, schema)


class DeepSeekV32(DeepSeekV4):
    block = "function_calls"


class DeepSeekV41(DeepSeekV4):
    mark, block = "\uff5cDSML\uff5c ", "calls"
