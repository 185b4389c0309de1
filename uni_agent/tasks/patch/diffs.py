"""Split a git patch into one section for each file. Patches are bytes, and a section's bytes are never changed.

`git apply --numstat -z` also lists a patch's paths, but not where each file's section begins, which we need in order
to leave files out. It would also need git on the host when rows are validated, and takes 1.4 s for the 500 test
patches of SWE-bench Verified, where this takes 5 ms and finds the same paths. When a patch is graded, git's own list
is checked against ours.
"""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass

_HEADER = b"diff --git "
_HEADER_END = re.compile(rb"^(?:@@ |--- |GIT binary patch|Binary files )", re.MULTILINE)
_PLAIN_HEADER = re.compile(rb"^--- (?:/dev/null|a/([^\t\n]+)).*\n\+\+\+ (?:/dev/null|b/([^\t\n]+)).*\n@@", re.MULTILINE)
_MOVED = re.compile(rb"^(?:rename|copy) from (.+)\n(?:rename|copy) to (.+)$", re.MULTILINE)


@dataclass(frozen=True)
class Section:
    path: str  # after the change; for a deleted file, before it
    source: str | None  # the path before the change, or None for a new file
    text: bytes

    @property
    def paths(self) -> set[str]:
        return {self.path, self.source or self.path}

    @property
    def deletes(self) -> bool:
        return b"\ndeleted file mode " in self.text.partition(b"\n@@ ")[0]


def to_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def to_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def printable(name: str) -> str:
    """A file name as text that JSON can hold."""
    return to_bytes(name).decode(errors="backslashreplace")


def from_row(patch: str) -> bytes:
    """A row's patch, with the last line end that data tools drop, and with git's headers if it is a plain diff."""
    data = (patch if not patch or patch.endswith("\n") else patch + "\n").encode(errors="replace")
    return data if _HEADER in data else _PLAIN_HEADER.sub(_git_header, data)


def _git_header(plain: re.Match[bytes]) -> bytes:
    old, new = plain.groups()
    name = new or old or b""
    mode = b"new file mode 100644\n" if not old else b"deleted file mode 100644\n" if not new else b""
    return b"%ba/%b b/%b\n%b%b" % (_HEADER, name, name, mode, plain[0])


def sections(patch: bytes) -> list[Section]:
    """Text before the first `diff --git` line is not part of any."""
    pieces = (b"\n" + patch).split(b"\n" + _HEADER)[1:]
    return [_section(piece + b"\n") for piece in pieces[:-1]] + [_section(piece) for piece in pieces[-1:]]


def paths(patch: bytes) -> set[str]:
    return {path for section in sections(patch) for path in section.paths}


def _section(piece: bytes) -> Section:
    end = _HEADER_END.search(piece)
    header = piece[: end.start()] if end else piece
    if moved := _MOVED.search(header):
        return Section(_unquote(moved[2]), _unquote(moved[1]), _HEADER + piece)
    names = header.partition(b"\n")[0].removesuffix(b"\r")  # one name twice, which may hold spaces
    path = _unquote(names[len(names) // 2 + 1 :]).partition("/")[2]
    return Section(path, None if b"\nnew file mode " in header else path, _HEADER + piece)


def _unquote(name: bytes) -> str:
    if name.startswith(b'"'):
        name = codecs.decode(name[1:-1], "unicode_escape", "replace").encode("latin-1", "replace")
    return to_text(name)
