"""Reads the values of a call's arguments: as JSON, or as plain text whose type the tool's schema gives."""

from __future__ import annotations

import ast
import contextlib
import json
import warnings
from typing import Any

from uni_agent import jsontext
from uni_agent.gateway.conversation import Json

WORDS = {"true": True, "false": False, "null": None, "none": None}
UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", str: "string"}


def without_conflicts(pairs: list[tuple[str, Any]]) -> Json:
    """The pairs as an object. Raises ValueError if a key has two values, since either may be meant."""
    found = dict(pairs)
    if len(found) < len(pairs) and any(found[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return found


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=without_conflicts)


def read_object(text: str, at: int) -> tuple[Json, int] | None:
    """The JSON object that begins at `at`, and where it ends."""
    if not text.startswith("{", at):
        return None
    try:
        end = _DECODER.raw_decode(text, at)[1]
        return jsontext.loads(text[at:end]), end
    except UNREADABLE:
        return None


def properties(schema: Json) -> Json:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def required(schema: Json) -> set[str]:
    found = schema.get("required")
    return {key for key in found if isinstance(key, str)} if isinstance(found, list) else set()


def by_schema(text: str, key: str, schema: Json) -> Any:
    return convert(text, types_of(properties(schema).get(key), schema))


def takes_text(key: str, schema: Json) -> bool:
    types = types_of(properties(schema).get(key), schema)
    return not types or "string" in types


def types_of(schema: Any, root: Json) -> set[str]:
    """The JSON types that a parameter's schema allows."""
    found: set[str] = set()
    for node in alternatives(schema, root):
        named = node.get("type")
        found.update(each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str))
        if named is None and isinstance(node.get("enum"), list):
            found.update(_TYPES.get(type(each), "null") for each in node["enum"])
        if node.get("nullable") is True:
            found.add("null")
    return found


def alternatives(schema: Any, root: Json) -> list[Json]:
    """A schema, and all that it combines or refers to."""
    found, waiting, followed = [], [schema], set()
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict):
            continue
        found.append(node)
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += node[key] if isinstance(node.get(key), list) else []
        if isinstance(reference := node.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)
    return found


def convert(text: str, types: set[str]) -> Any:
    """Convert `text` to one of `types`. If it fits none it stays a string, and the tool reports the error."""
    if types <= {"string"}:
        return text
    try:
        value = _literal(text.strip())
    except UNREADABLE:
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
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    with contextlib.suppress(ValueError):
        return jsontext.loads(text)
    with warnings.catch_warnings(action="ignore"):
        return jsontext.loads(json.dumps(ast.literal_eval(text)))
