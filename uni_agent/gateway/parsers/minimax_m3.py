"""MiniMax M3 writes arguments as nested elements, and puts a mark before every tag. Without the marks, a call is

<tool_call><invoke name="f"><text>a string</text><lines><item>1</item><item>2</item></lines></invoke></tool_call>
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from uni_agent import jsontext
from uni_agent.gateway.conversation import Call, Json
from uni_agent.gateway.parsers import values
from uni_agent.gateway.parsers.base import Parser, Schemas

MARK = "]<]minimax[>["
_MARK = re.escape(MARK)
_INVOKE = re.compile(rf"""(?P<tag>{_MARK}<invoke name=["']?(?P<name>[^<>\n"']{{1,256}})["']?>)(?:\s*(?P=tag))?""")
_TAG = re.compile(rf"{_MARK}<(?P<closes>/?)(?P<name>[^<>\n]{{1,256}}?)/?>")
_INVOKE_END = re.compile(rf"(?:{_MARK}</invoke/?>\s*){{0,3}}{_MARK}</invoke/?>")
_STRAY = re.compile(rf"(?:\s*{_MARK}</(?:invoke|tool_call)>){{1,8}}\s*{_MARK}<(?!/|invoke name=|tool_call>)")


@dataclass(slots=True)
class _Element:
    name: str
    text: str = ""
    children: list[_Element] = field(default_factory=list)


class MiniMaxM3(Parser):
    start, end = f"{MARK}<tool_call>", f"{MARK}</tool_call>"
    think = ("<mm:think>", "</mm:think>")
    head = rf"{_MARK}<(?!/tool_call>)|<invoke"

    def bare_openers(self, names: Iterable[str]) -> list[str]:
        return [f'{MARK}<invoke name="{name}">' for name in names]

    def is_headless(self, text: str) -> bool:
        return text.rstrip().endswith((self.end, f"{MARK}</invoke>")) and self.start not in text

    def read_call(self, text: str, at: int, schemas: Schemas) -> tuple[Call, int] | None:
        if not (invoke := _INVOKE.match(text, at)):
            return None
        schema = schemas.get(name := invoke["name"].strip(), {})
        try:
            elements, at = _elements(text, invoke.end(), schema)
            arguments = _object(elements, [schema], schema)
        except ValueError:
            return None
        end = _INVOKE_END.match(text, at)
        ended = end or text.startswith(self.end, at)
        if _STRAY.match(text, at) or (not ended and values.required(schema) - arguments.keys()):
            return None
        return Call(name, arguments), end.end() if end else at


def _elements(text: str, at: int, schema: Json) -> tuple[list[_Element], int]:
    """A call's arguments, and where they end. Raises ValueError if their meaning is not clear."""
    path, previous = [_Element("")], ""  # the open elements, and the last tag
    while (mark := text.find(MARK, at)) >= 0:
        if not (tag := _TAG.match(text, mark)) or len(path) > jsontext.MAX_DEPTH:
            raise ValueError("a tag is broken")
        between, at, name = text[at:mark], tag.end(), tag["name"]
        if tag[0] == previous and not between.strip() and not _may_nest(tag, path, schema):
            continue  # it is doubled
        previous = tag[0]
        if tag["closes"] and name == path[-1].name:
            _close(path, between)
            continue
        if between.strip():
            _close(path, between.removesuffix("\n").removesuffix(f"</{path[-1].name}>"))  # its closing tag is lost
        if name == "tool_call" or name.startswith("invoke name=") or (tag["closes"] and name == "invoke"):
            if len(path) > 1:
                raise ValueError("an element is not closed")
            return path[0].children, mark
        if not tag["closes"]:
            path[-1].children.append(element := _Element(name))
            path.append(element)
        elif name == path[-1].name:
            path.pop()
        else:
            raise ValueError("a tag closes nothing")
    if len(path) > 1 or text[at:].strip():
        raise ValueError("it stops in a value")
    return path[0].children, at


def _may_nest(tag: re.Match[str], path: list[_Element], schema: Json) -> bool:
    """Whether a repeated tag may be that of another element of the same name, as in a list of lists."""
    if tag["closes"]:
        return tag["name"] == path[-1].name
    types = values.types_of(values.properties(schema).get(tag["name"]), schema)
    return len(path) > 2 or "object" in types or (tag["name"] == "item" and "array" in types)


def _close(path: list[_Element], text: str) -> None:
    if len(path) == 1 or (path[-1].children and text.strip()):
        raise ValueError("a value has no key")
    path.pop().text = text


def _object(elements: list[_Element], schemas: list[Json], root: Json) -> Json:
    def schema_of(key: str) -> Json:
        return {"anyOf": [values.properties(each).get(key, each.get("additionalProperties")) for each in schemas]}

    return values.without_conflicts([(each.name, _value(each, schema_of(each.name), root)) for each in elements])


def _value(element: _Element, schema: Json, root: Json) -> Any:
    types, schemas = values.types_of(schema, root), values.alternatives(schema, root)
    containers = types & {"array", "object"}
    if not element.children:
        if containers and "string" not in types and not element.text.strip():
            return [] if "array" in types else {}
        return values.convert(element.text, types)
    listed = all(child.name == "item" for child in element.children)
    if containers == {"array"} or (listed and containers != {"object"}):
        items = {"anyOf": [each.get("items") for each in schemas]}
        return [_value(child, items, root) for child in element.children]
    return _object(element.children, schemas, root)
