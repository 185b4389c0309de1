"""Reads JSON as models, model servers and agents write it, which is not always valid."""

from __future__ import annotations

import json
from typing import Any

import orjson

MAX_DEPTH = 64


def loads(text: bytes | str, max_depth: int | None = MAX_DEPTH) -> Any:
    """Raises ValueError for anything but JSON of at most `max_depth` levels.

    Half of a surrogate pair, which a JavaScript client leaves when it cuts a long output, and bytes that are not
    UTF-8 become U+FFFD. A raw newline or tab in a string is accepted.
    """
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        value = _loads_leniently(text if isinstance(text, str) else text.decode(errors="replace"))
    if max_depth is None:
        return value
    level: list[Any] = [[value]]
    for _ in range(max_depth + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return value
    raise ValueError(f"it is nested more than {max_depth} levels deep")


def loads_or_none(text: bytes | str) -> Any:
    """For text that may be anything, such as a line of a program's output. Its depth is not checked."""
    try:
        return loads(text, None)
    except ValueError:
        return None


def _loads_leniently(text: str) -> Any:
    try:
        valid = json.dumps(json.loads(text, strict=False), ensure_ascii=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return orjson.loads(valid.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
