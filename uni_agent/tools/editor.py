"""`str_replace_editor`. It works on bytes, and changes only those that it was asked to."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import io
import posixpath
from typing import Any, Literal

import orjson
from pydantic import Field, field_validator

from uni_agent.sandbox import FileError, Sandbox
from uni_agent.sandbox.output import clip
from uni_agent.sandbox.quoting import quote
from uni_agent.tools.base import MAX_OBSERVATION, Arguments, Observation, Tool, ToolConfig, ToolError

MAX_FILE = 16 << 20
MAX_UNDO = 32 << 20  # bytes of earlier contents; the oldest go first
CONTEXT_LINES = 4


class EditorArguments(Arguments):
    command: Literal["view", "create", "str_replace", "insert", "undo_edit"] = Field(description="What to do.")
    path: str = Field(min_length=1, max_length=4096, description="The absolute path of a file, or for view a folder.")
    file_text: str | None = Field(None, description="For create: the whole content.")
    old_str: str | None = Field(None, description="For str_replace: the exact text to replace. It must occur once.")
    new_str: str | None = Field(None, description="For str_replace: the new text. For insert: the lines to add.")
    insert_line: int | None = Field(None, description="For insert: the line to add after; 0 is the top.")
    view_range: list[int] | None = Field(None, description="For view: [first, last] line, from 1; -1 is the end.")

    @field_validator("view_range", mode="before")
    @classmethod
    def _list_as_text(cls, value: Any) -> Any:
        with contextlib.suppress(orjson.JSONDecodeError):
            return orjson.loads(value) if isinstance(value, str) else value
        return value


class Editor(Tool[ToolConfig, EditorArguments]):
    name = "str_replace_editor"
    description = (
        "Read and edit files. view shows a file with line numbers, or lists a folder two levels deep. "
        "create writes a whole file. str_replace swaps one exact piece of text, white space included. "
        "insert adds lines. undo_edit takes back your last edit of a file."
    )
    Arguments = EditorArguments

    def __init__(self, config: ToolConfig, sandbox: Sandbox, action_timeout: float | None = None) -> None:
        super().__init__(config, sandbox, action_timeout)
        self._undo: list[tuple[str, bytes | None]] = []  # None: the file did not exist

    async def call(self, arguments: EditorArguments) -> Observation:
        if "\0" in arguments.path:
            raise ToolError("the path holds a NUL character.")
        path = posixpath.join(self.sandbox.workdir or "", arguments.path)
        text = await getattr(self, f"_{arguments.command}")(path, arguments)
        return Observation(clip(text, MAX_OBSERVATION))

    async def _view(self, path: str, arguments: EditorArguments) -> str:
        try:
            lines = _lines(await self._read(path))
        except FileError as error:
            if error.problem != "folder":
                raise
            return await self._list(path)
        if arguments.view_range and len(arguments.view_range) != 2:
            raise ToolError("view_range must be two numbers, [first, last].")
        if not lines:
            return f"{path} is empty."
        first, last = arguments.view_range or (1, -1)
        if not 1 <= first <= len(lines) or (last != -1 and last < first):
            raise ToolError(f"view_range [{first}, {last}] does not fit {path}, which has {len(lines)} lines.")
        last = len(lines) if last == -1 else last
        if last - first > 20_000:  # it would hold up every other rollout
            return await asyncio.to_thread(_numbered, lines, first, last)
        return _numbered(lines, first, last)

    async def _list(self, path: str) -> str:
        script = f"""shopt -s nullglob; cd -- {quote(path)} || exit
        for a in *; do
          if [ -d "$a" ]; then printf '%s/\\n' "$a"; else printf '%s\\n' "$a"; fi
          for b in "$a"/*; do printf '%s\\n' "$b"; done
        done"""
        done = await self.sandbox.exec(script, timeout=60, limit=MAX_OBSERVATION - 5000, tidy=True)
        return f"In {path}, two levels deep, hidden files left out:\n{done.text}"

    async def _create(self, path: str, arguments: EditorArguments) -> str:
        content = _needed(arguments.file_text, "file_text", "create").encode()
        before: bytes | None = None
        try:
            before = await self._read(path)
        except FileError as error:
            if error.problem != "missing":
                raise
        await self._write(path, before, content)
        return f"{'Created' if before is None else 'Overwrote'} {path}."

    async def _str_replace(self, path: str, arguments: EditorArguments) -> str:
        old, new = _needed(arguments.old_str, "old_str", "str_replace").encode(), (arguments.new_str or "").encode()
        if not old:
            raise ToolError("old_str is empty. Use insert or create to add text.")
        before = await self._read(path)
        knows_of_crs = b"\r" in old and old in before  # `view` does not show them
        if not knows_of_crs and (_all_crlf(before) or (old not in before and _crlf(old) in before)):
            old, new = _crlf(old), _crlf(new)
        start = before.find(old)
        if start < 0:
            raise ToolError(f"old_str does not occur in {path}. It must match exactly, tabs and spaces included.")
        line = before.count(b"\n", 0, start) + 1
        if (second := before.find(old, start + 1)) >= 0:
            other = before.count(b"\n", 0, second) + 1
            raise ToolError(
                f"old_str occurs more than once in {path}, as on lines {line} and {other}. Give more of it."
            )
        return await self._edit(path, before, start, old, new)

    async def _insert(self, path: str, arguments: EditorArguments) -> str:
        new = _needed(arguments.new_str, "new_str", "insert").encode()
        before = await self._read(path)
        lines, after = _lines(before), arguments.insert_line
        if after is None or not 0 <= after <= len(lines):
            raise ToolError(f"insert needs insert_line, from 0 to {len(lines)} for {path}.")
        if after and not lines[after - 1].endswith(b"\n"):
            new = b"\n" + new
        elif not new.endswith(b"\n"):
            new += b"\n"
        new = _crlf(new) if _all_crlf(before) else new
        start = sum(map(len, lines[:after]))
        if not after and before.startswith(codecs.BOM_UTF8):  # the mark must stay first
            start, new = len(codecs.BOM_UTF8), new.removeprefix(codecs.BOM_UTF8)
        return await self._edit(path, before, start, b"", new)

    async def _undo_edit(self, path: str, arguments: EditorArguments) -> str:
        edits = [index for index, (edited, _) in enumerate(self._undo) if edited == posixpath.normpath(path)]
        if not edits:
            raise ToolError(f"there is no edit of {path} to undo.")
        if (before := self._undo[edits[-1]][1]) is not None:
            await self.sandbox.write_file(path, before)
        elif not (done := await self.sandbox.exec(f"rm -f -- {quote(path)}", timeout=60, tidy=True)).ok:
            raise ToolError(done.tail())
        del self._undo[edits[-1]]
        return f"Took back the last edit of {path}."

    async def _read(self, path: str) -> bytes:
        return await self.sandbox.read_file(path, limit=MAX_FILE)

    async def _edit(self, path: str, before: bytes, start: int, old: bytes, new: bytes) -> str:
        content = before[:start] + new + before[start + len(old) :]
        await self._write(path, before, content)
        line = before.count(b"\n", 0, start) + 1
        around = _numbered(_lines(content), max(1, line - CONTEXT_LINES), line + new.count(b"\n") + CONTEXT_LINES)
        return f"Edited {path}. That part now reads:\n{around}"

    async def _write(self, path: str, before: bytes | None, content: bytes) -> None:
        await self.sandbox.write_file(path, content)
        self._undo.append((posixpath.normpath(path), before))
        while sum(len(kept or b"") for _, kept in self._undo) > MAX_UNDO:
            del self._undo[0]


def _needed(value: str | None, name: str, command: str) -> str:
    if value is None:
        raise ToolError(f"{command} needs {name}.")
    return value


def _lines(content: bytes) -> list[bytes]:
    """Split at newlines alone, as grep and compilers count lines."""
    return io.BytesIO(content).readlines()


def _numbered(lines: list[bytes], first: int, last: int) -> str:
    shown = (line.removesuffix(b"\n").removesuffix(b"\r") for line in lines[first - 1 : last])
    return b"\n".join(b"%6d\t%b" % each for each in enumerate(shown, first)).decode(errors="replace")


def _all_crlf(content: bytes) -> bool:
    return 0 < content.count(b"\r\n") == content.count(b"\n")


def _crlf(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
