"""Calls as tags: <tool_call><function=f><parameter=p>value</parameter></function></tool_call>."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from uni_agent import jsontext
from uni_agent.gateway.conversation import Call, Json

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_FUNCTION_END = re.compile(r"\s*</function>\s*")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
_PARAMETER_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>))")
_LINE_OPENS_PARAMETER = re.compile(r"^<parameter=([^<>\n]+)>", re.MULTILINE)
_NEXT_CALL = re.compile(r"</tool_call>\s*<tool_call>")
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", str: "string"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class Qwen3Coder:
    start = "<tool_call>"
    end = "</tool_call>"

    def parse(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        calls, at = [], 0
        while function := _FUNCTION.match(body, at):
            name, at = function[1].strip(), function.end()
            schema = schemas.get(name, {})
            known = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
            arguments = {}
            while parameter := _PARAMETER.match(body, at):
                end = _PARAMETER_END.search(body, parameter.end())
                if end is None:
                    return []
                key, at = parameter[1].strip(), end.end()
                text = body[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
                if _NEXT_CALL.search(text) or any(inner in known for inner in _LINE_OPENS_PARAMETER.findall(text)):
                    return []  # its own closing tag is missing, and it has swallowed what came next
                arguments[key] = _convert(text, _types(known.get(key), schema))
            closing = _FUNCTION_END.match(body, at)
            if closing is None or not name:
                return []
            calls.append(Call(name, arguments))
            at = closing.end()
        return calls if at == len(body) else []


def _types(schema: Any, root: Json) -> set[str]:
    """The JSON types that a parameter's schema allows."""
    found: set[str] = set()
    waiting, followed = [schema], set()
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict):
            continue
        named = node.get("type")
        found.update(each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str))
        if named is None and isinstance(node.get("enum"), list):
            found.update(_TYPES.get(type(each), "null") for each in node["enum"])
        if node.get("nullable") is True:
            found.add("null")
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += node[key] if isinstance(node.get(key), list) else []
        if isinstance(reference := node.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)
    return found


def _convert(text: str, types: set[str]) -> Any:
    """Convert `text` to one of `types`. If it fits none it stays a string, and the tool reports the error."""
    if types <= {"string"}:
        return text
    try:
        value = _literal(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    if value is None:
        return None if "null" in types or "string" not in types else text
    kind = _TYPES[type(value)]
    if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
        return value
    if kind == "number" and "integer" in types and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return text


def _literal(text: str) -> Any:
    """JSON, or a Python literal, which is how the template itself writes True and None."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with contextlib.suppress(ValueError):
        return jsontext.loads(text)
    with warnings.catch_warnings(action="ignore"):
        return jsontext.loads(json.dumps(ast.literal_eval(text)))
