"""A folder as one text field of a row: a gzipped tar in base64, which parquet and JSON Lines both keep exactly."""

from __future__ import annotations

import base64
import gzip
import io
import os
import stat
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from uni_agent.errors import BadInput

MAX_BYTES = 64 << 20
MAX_ENTRIES = 10_000
MAX_DEPTH = 64
TOO_LARGE = f"more than {MAX_BYTES >> 20} MiB or {MAX_ENTRIES:,} files"


class Unsupported(BadInput):
    """A task that Harbor may run, and we cannot. The message names the feature."""


@dataclass(frozen=True)
class Entry:
    mode: int  # with the type: a file, a folder or a link
    data: bytes = b""  # a file's content, or a link's target


Tree = Mapping[str, Entry]  # by relative path, each folder before what it holds


def read_tree(folder: Path, root: Path, *, keep_links: bool = True) -> Tree:
    """No link may lead out of `root`. One that is not kept, or that leaves `folder`, becomes a copy of its target."""
    tree: dict[str, Entry] = {}
    size = 0
    for path, is_link in _walk(folder, folder, root, keep_links):
        status = path.lstat() if is_link else path.stat()
        size += status.st_size * stat.S_ISREG(status.st_mode)
        if size > MAX_BYTES or len(tree) == MAX_ENTRIES:
            raise Unsupported(f"{TOO_LARGE} in {folder.name}/")
        data = os.fsencode(path.readlink()) if is_link else path.read_bytes() if path.is_file() else b""
        tree[path.relative_to(folder).as_posix()] = Entry(status.st_mode & ~0o7000, data)
    return tree


def check_within(path: Path, root: Path) -> None:
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        raise BadInput(f"{path} is a link that leads out of {root}. Put a copy of its target there.")


def _walk(here: Path, folder: Path, root: Path, keep_links: bool) -> Iterator[tuple[Path, bool]]:
    """Yield each path, and whether it is a symbolic link that stays one."""
    if len(here.parts) - len(folder.parts) > MAX_DEPTH:
        raise BadInput(f"{folder} is nested more than {MAX_DEPTH} deep. Flatten it.")
    for path in sorted(here.iterdir()):
        if not str(path.relative_to(folder)).isprintable():
            raise BadInput(f"the name {str(path)!a} is not printable UTF-8 text. Rename the file.")
        if path.is_symlink():
            check_within(path, root)
            if keep_links and _stays_inside(path, folder):
                yield path, True
                continue
            if path.is_dir() and any(path.samefile(above) for above in path.parents):
                raise BadInput(f"{path} is a link to a folder that holds it. Remove it.")
        if not path.is_dir() and not path.is_file():
            raise BadInput(f"{path} is a broken link, a pipe or a device. Remove it.")
        yield path, False
        if path.is_dir():
            yield from _walk(path, folder, root, keep_links)


def _stays_inside(link: Path, folder: Path) -> bool:
    target = os.path.normpath(link.parent.relative_to(folder) / link.readlink())
    return not target.startswith(("/", "..")) and os.path.realpath(folder / target) == os.path.realpath(link)


def pack(tree: Tree) -> str:
    """Pack a folder as text. The same files always give the same text."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, entry in tree.items():
            member = tarfile.TarInfo(name)
            member.mode = stat.S_IMODE(entry.mode)
            if stat.S_ISDIR(entry.mode):
                member.type = tarfile.DIRTYPE
            elif stat.S_ISLNK(entry.mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(entry.data)
            else:
                member.size = len(entry.data)
            tar.addfile(member, io.BytesIO(entry.data))
    return base64.b64encode(gzip.compress(buffer.getvalue(), 6, mtime=0)).decode()


def unpack(text: str) -> Tree:
    """Unpack into memory. Raises ValueError for what `pack` cannot have written."""
    tree: dict[str, Entry] = {}
    limit = MAX_BYTES + MAX_ENTRIES * 4096  # with the headers
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(base64.b64decode(text, validate=True))).read(limit + 1)
        if len(data) > limit:
            raise ValueError(f"it holds {TOO_LARGE}")
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            for member in tar:
                _check_place(member.name, tree)
                tree[member.name] = _entry(tar, member)
    except (ValueError, OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise ValueError(f"is not a packed folder ({error}). Run the preprocess command again.") from None
    return tree


def _check_place(name: str, tree: Tree) -> None:
    path, parent = PurePosixPath(name), name.rpartition("/")[0]
    plain = name.isprintable() and path.parts and str(path) == name and not {"/", ".."} & set(path.parts)
    if not plain or name in tree or (parent and not (parent in tree and stat.S_ISDIR(tree[parent].mode))):
        raise ValueError(f"the path {name!r:.200} is out of place")
    if len(tree) == MAX_ENTRIES:
        raise ValueError(f"it holds {TOO_LARGE}")


def _entry(tar: tarfile.TarFile, member: tarfile.TarInfo) -> Entry:
    mode = member.mode & 0o777
    if member.isdir():
        return Entry(stat.S_IFDIR | mode)
    if member.issym():
        return Entry(stat.S_IFLNK | mode, os.fsencode(member.linkname))
    if member.isreg() and not member.issparse() and (file := tar.extractfile(member)):
        return Entry(stat.S_IFREG | mode, file.read())
    raise ValueError(f"{member.name!r:.200} is not a file, a folder or a link")
