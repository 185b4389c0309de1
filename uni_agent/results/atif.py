"""trajectory.json in ATIF. It is whole after every step, yet each step is written only once."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import orjson

from uni_agent.files import replace_tail

SCHEMA_VERSION = "ATIF-v1.8"


class TrajectoryFile:
    """Each write goes over the closing brackets of the one before, and brings new ones."""

    def __init__(self, path: Path, session_id: str) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o644)
        self._unwritten = orjson.dumps({"schema_version": SCHEMA_VERSION, "session_id": session_id})[:-1]
        self._unwritten += b',"steps":[\n'
        self._offset = 0
        self._path = path
        self._close_step = b""
        self.steps = 0

    def add_step(self, step: dict[str, Any]) -> None:
        self.steps += 1
        self._unwritten += self._close_step + (b",\n" if self.steps > 1 else b"")
        self._unwritten += orjson.dumps({"step_id": self.steps, **step})[:-1]
        self._close_step = b"}"

    def add_result(self, result: dict[str, Any]) -> None:
        """Add to the last step's observation."""
        self._unwritten += b',"observation":{"results":[' if self._close_step == b"}" else b","
        self._unwritten += orjson.dumps(result)
        self._close_step = b"]}}"

    def flush(self, summary: dict[str, Any]) -> None:
        """`summary` has the keys that follow `steps`."""
        data = b"%b%b\n],%b\n" % (self._unwritten, self._close_step, orjson.dumps(summary)[1:])
        replace_tail(self._fd, self._offset, data)
        self._offset, self._unwritten = self._offset + len(self._unwritten), b""

    def close(self) -> None:
        os.close(self._fd)
        if not self._offset:  # the disk was full from the start, and an empty file is not JSON
            self._path.unlink(missing_ok=True)


def text_of(content: Any) -> str:
    """A message's content as text. Parts that are not text are named by their type."""
    if isinstance(content, list):
        return "\n".join(text_of(part) for part in content)
    if isinstance(content, dict):
        text = content.get("text")
        return text if isinstance(text, str) else f"[{content.get('type', 'content')}]"
    return "" if content is None else str(content)
