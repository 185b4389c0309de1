"""JSON from clients and models, read within a limit of depth."""

from __future__ import annotations

import re
from typing import Any

import orjson

MAX_DEPTH = 64
_ESCAPE = re.compile(rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F]\w\w)")


def loads(text: bytes | str) -> Any:
    """Raises ValueError for anything but JSON of at most MAX_DEPTH levels."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
        # A JavaScript client that cuts a long output can leave half of a surrogate pair.
        data = text.encode() if isinstance(text, str) else text
        value = orjson.loads(_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], data))
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return value
    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
