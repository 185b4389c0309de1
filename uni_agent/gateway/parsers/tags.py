"""The families that write each argument between tags, with no escaping: Qwen3-Coder, GLM, DeepSeek and MiniMax."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from uni_agent import jsontext
from uni_agent.gateway.conversation import Call, Json
from uni_agent.gateway.parsers import values
from uni_agent.gateway.parsers.base import NAME, Parser, Schemas
from uni_agent.gateway.parsers.shown import begins_line

_MAX_UNCLOSED = 8  # tags inside a value, after which the search for their closing tags is given up
_MAX_NESTED = 32  # calls inside one another, each in an open value
_WORD = r"[^<>\n]{1,256}"
_MISSPELT_END = re.compile(r"</(?P<word>\w{1,64})[^<>\n]{0,64}+>?\s*\Z")
_DAMAGED = (
    r"""\s*+(?:<?[^<>/\n=]{0,16}param\w{0,8}(?: name)?[=:> ]|[<=]{1,2}|(?=\w{1,64}>))"""
    r"""["']?(?P<key>[\w.-]{1,64}+)["']?(?: \w{1,16}="\w{1,16}")?(?:>|(?=\n))"""
)
_NEW_VALUE = re.compile(r"\n(?!</)")
_QUOTED = r"""["']?(?P<{}>[^<>\n"']{{1,256}})["']?"""


class _Value(NamedTuple):
    text: str
    closed: bool  # by its closing tag
    parameter: re.Match[str]  # its opening tag


class Tagged(Parser):
    """The attributes are patterns."""

    function: str  # opens a call, and has the group `name`
    function_end: str
    parameter: str  # opens a value, and has the group `key`
    parameter_end: str
    loose_parameter = ""  # a wider form of `parameter`, for where one is expected
    damaged_parameter = _DAMAGED  # what is left of `parameter`, if it still has the `key`
    element = r"<[^<>/\s]{0,16} ?parameter\b"  # whatever else `parameter_end` may close, as in an XML file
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
        self._ended = re.compile(rf"\s*(?:{self.function_end}|{end})")
        self._nameless = re.compile(rf"\s*(?:{self.element}|<arg_key>)")
        self._tail = re.compile(rf"{self.parameter_end}\s*{self.function_end}(?:\s*{end})?\Z")
        self._any_head = re.compile(f"{start}|{nested}")
        self._closing_tag = re.compile(self.parameter_end)
        self._paired = re.compile(rf"(?P<close>{self.parameter_end})|{self.element}")
        self._damaged = re.compile(self.damaged_parameter)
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
        keys = values.properties(schema).keys()
        written: dict[str, _Value] = {}
        while parameter := self._parameter.match(text, at):
            key = parameter["key"].strip()
            if not (ends := self._value_end(text, parameter.end(), keys - {key})):
                return None
            value, at = text[parameter.end() : ends[0]], ends[1]
            if key in written and written[key].text.strip() not in ("", value.strip()):
                return None  # two values for one key
            written[key] = _Value(value, ends[0] < at, parameter)
        end = self._call_end.match(text, at)
        if not end or self._stray_parameter.match(text, at):
            return None  # if it was closed before its last parameter, it must not run without that one
        if not self._ended.match(text, at) and values.required(schema) - written.keys():
            return None  # it was given up halfway
        arguments = self._arguments(written, schema)
        return None if arguments is None else (Call(name, arguments), end.end())

    def is_headless(self, text: str) -> bool:
        tail = text.rstrip()[-128:]
        return tail.endswith(">") and bool(self._tail.search(tail)) and not self._any_head.search(text)

    def trim(self, text: str, closed: bool) -> str:
        return text if closed else text.removesuffix("\n")

    def value(self, text: str, parameter: re.Match[str], schema: Json) -> Any:
        return values.by_schema(text, parameter["key"].strip(), schema)

    def _arguments(self, written: dict[str, _Value], schema: Json) -> Json | None:
        """A value runs on past its closing tag if the next opening tag is damaged or missing. If what is left of that
        tag names a key, the two values are parted. If not, the call cannot be read."""
        arguments: Json = {}
        missing = values.properties(schema).keys() - written.keys()
        for key, (text, closed, parameter) in written.items():
            while stray := self._stray_end(text):
                damaged = _is_placed_as_a_tag(text, stray.start()) and self._damaged.match(text, stray.end())
                if not (damaged and damaged["key"] in missing):
                    if not closed or self._ends_a_value(text, stray, missing, schema):
                        return None
                    break
                arguments[key] = self.value(self.trim(text[: stray.start()], closed=True), parameter, schema)
                key, text, parameter = damaged["key"], text[damaged.end() :], damaged
                missing.remove(key)
            text = text if closed else without_misspelt_end(text, key)
            arguments[key] = self.value(self.trim(text, closed), parameter, schema)
        return arguments

    def _stray_end(self, value: str) -> re.Match[str] | None:
        """The first closing tag in a value that closes nothing in it."""
        depth = 0
        for tag in self._paired.finditer(value) if self._closing_tag.search(value) else ():
            depth += -1 if tag["close"] else 1
            if depth < 0:
                return tag
        return None

    def _ends_a_value(self, text: str, stray: re.Match[str], missing: set[str], schema: Json) -> bool:
        """Whether what follows a closing tag may be the value of a missing key. If not, the tag is part of the text.

        Any text fits a string, so for an optional one the tag must also stand as the template would put it."""
        rest = self._closing_tag.split(text[stray.end() :], maxsplit=1)[0]
        placed = _is_placed_as_a_tag(text, stray.start())
        return any(
            key in values.required(schema)
            or not isinstance(values.by_schema(rest, key, schema), str)
            or (placed and (self._nameless.match(rest) or (rest.startswith("\n") and values.takes_text(key, schema))))
            for key in missing
        )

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
                placed = not on_own_lines or _NEW_VALUE.match(text, tag.end())
                if not open_calls and (begins_line or (placed and tag["key"].strip() in keys)):
                    likely = likely or (at, at)
                open_values += 1
            elif kind == "call":
                open_calls += 1
            elif open_calls:
                open_calls -= 1
            elif self._after_call.match(text, tag.end()) or (
                tag[0].endswith(self.end) and (begins_line or likely or text.startswith("\n", tag.end()))
            ):
                if likely and not call_ended:
                    break
                likely, call_ended = likely or (at, at), True
            if (call_ended and open_calls) or (likely and open_values + open_calls > _MAX_UNCLOSED):
                break
            if min(open_values, open_calls) > _MAX_NESTED:
                break
        return likely


def _is_placed_as_a_tag(value: str, at: int) -> bool:
    """A template indents no tag, and puts it on a line of its own if the value began on one."""
    return value[at - 1 : at] == "\n" or not (value.startswith("\n") or begins_line(value, at))


def without_misspelt_end(value: str, key: str) -> str:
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
    parameter_end, element = "</arg_value/?>", "<arg_value>"
    damaged_parameter = r"\s*+(?P<key>[\w.-]{1,64})\s*<arg_value>"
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
        string = parameter.groupdict().get("string")
        if string == "false":
            try:
                return jsontext.loads(text)
            except ValueError:
                pass
        return text if string == "true" else super().value(text, parameter, schema)


class DeepSeekV32(DeepSeekV4):
    block = "function_calls"


class DeepSeekV41(DeepSeekV4):
    mark, block = "\uff5cDSML\uff5c ", "calls"
