"""Reads and writes server-sent events, in which model servers stream their replies."""

from __future__ import annotations

from typing import Any

import orjson

DONE = b"[DONE]"  # the data of the event with which OpenAI's streams end


class EventReader:
    """Cuts a stream into the data of its events. Model servers put each event's data on one line, and some leave
    out the blank line after it. Comments and the other fields are dropped."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of the events that this chunk completes. An empty chunk says that the stream has ended."""
        self._parts.append(chunk)
        if chunk and b"\n" not in chunk:
            return []
        lines = b"".join(self._parts).split(b"\n")
        self._parts = [lines.pop()] if chunk else []
        return [data for line in lines if line.startswith(b"data:") and (data := line[5:].strip())]


def event(data: dict[str, Any]) -> bytes:
    """One event. It is named after the data's `type`, if that has one."""
    name = b"event: %b\n" % data["type"].encode() if "type" in data else b""
    return b"%bdata: %b\n\n" % (name, orjson.dumps(data))
