"""conversation.jsonl: a rollout's conversation as the model last saw it, plus its last reply, and the tool schemas.

Both are in OpenAI's chat form. The file is a log of edits, so a step writes only what has changed, even when an agent
CLI rewrites earlier messages. The first line is `{"format_version": 1}`, and each later line is one of:

    {"tools": [...]}                             these are now the tools
    {"at": 4, "remove": 1, "insert": [...]}      messages[4:5] are replaced by these
"""

from __future__ import annotations

import contextlib
import difflib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from uni_agent.errors import BadInput
from uni_agent.files import replace_tail
from uni_agent.results import layout
from uni_agent.results.folder import open_inside

FORMAT_VERSION = 1


@dataclass
class Conversation:
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)


class ConversationLog:
    """Keeps the conversation as JSON text, and writes each change to the attempt's folder, if it has one."""

    def __init__(self, folder: Path | None, redact: Callable[[bytes], bytes] = bytes) -> None:
        self._path = folder and str(folder / layout.CONVERSATION)
        self._redact = redact
        self._header = orjson.dumps({"format_version": FORMAT_VERSION}) + b"\n"  # empty once it is written
        self._messages: list[bytes] = []
        self._tools = b"[]"

    @property
    def is_empty(self) -> bool:
        return not self._messages

    def extend(self, messages: list[bytes]) -> None:
        """Add messages that are already JSON."""
        self._write([_edit(len(self._messages), 0, messages)])
        self._messages += map(_trimmed, messages)

    def replace(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
        """This is now the whole conversation."""
        old, new, lines = self._messages, list(map(orjson.dumps, messages)), []
        if (schemas := orjson.dumps(tools)) != self._tools:
            lines.append(b'{"tools":%b}\n' % schemas)
        same = next((at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None)
        same = min(len(old), len(new)) if same is None else same
        changes = difflib.SequenceMatcher(None, old[same:], new[same:], autojunk=False).get_opcodes()
        for change, old_start, old_end, start, end in changes:
            if change != "equal":
                lines.append(_edit(same + start, old_end - old_start, new[same + start : same + end]))
        self._write(lines)
        self._messages[same:], self._tools = map(_trimmed, new[same:]), _trimmed(schemas)

    def value(self) -> Conversation:
        messages = self._redact(b"[%b]" % b",".join(self._messages))
        return Conversation(orjson.loads(messages), orjson.loads(self._tools))

    def _write(self, lines: list[bytes]) -> None:
        if self._path and lines:
            with contextlib.suppress(FileNotFoundError):  # if the log folder was deleted, the run's claim reports that
                fd = os.open(self._path, os.O_RDWR | (os.O_CREAT | os.O_TRUNC if self._header else 0), 0o644)
                try:  # it is not kept open, because open files limit how many rollouts can run at once
                    replace_tail(fd, os.lseek(fd, 0, os.SEEK_END), self._header + self._redact(b"".join(lines)))
                finally:
                    os.close(fd)
            self._header = b""


def _trimmed(text: bytes) -> bytes:
    """A copy to keep. What orjson returns holds on to its whole buffer, which is 4 kB at least."""
    return bytes(memoryview(text))


def _edit(at: int, remove: int, insert: Iterable[bytes]) -> bytes:
    return b'{"at":%d,"remove":%d,"insert":[%b]}\n' % (at, remove, b",".join(insert))


def read_conversation(folder: Path) -> Conversation | None:
    """The conversation in a rollout's folder, or None if it has none, as in a run stored by an older release.

    A last line that was only partly written is ignored.
    """
    try:
        with open_inside(folder.parent, folder.name, layout.CONVERSATION) as file:
            lines = [line for line in file if line.endswith(b"\n")]
    except FileNotFoundError:
        return None
    path, conversation = folder / layout.CONVERSATION, Conversation()
    for number, line in enumerate(lines, 1):
        try:
            match orjson.loads(line):
                case {"format_version": int(version)} if version > FORMAT_VERSION:
                    raise BadInput(f"{path} has format version {version}. Upgrade Uni-Agent to read it.")
                case {"tools": list(tools)}:
                    conversation.tools = tools
                case {"at": int(at), "remove": int(remove), "insert": list(insert)}:
                    conversation.messages[at : at + remove] = insert
        except orjson.JSONDecodeError:
            raise BadInput(f"{path}, line {number}: not valid JSON, so the file is damaged.") from None
    return conversation


def read_answer(folder: Path) -> str:
    """The agent's final answer in a rollout's folder. It is empty if the agent gave none."""
    try:
        with open_inside(folder.parent, folder.name, layout.ANSWER) as file:
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
