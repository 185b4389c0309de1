"""Read users' parquet and JSON Lines files, whatever their encoding and line ends, and write files atomically."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import orjson

from uni_agent.errors import BadInput

MAX_LINE = 256 << 20
MAX_DEPTH = 64


def user_path(path: str | Path) -> Path:
    """Expand `~` as a shell does. `Path.expanduser` raises an exception for a typo such as `~logs/a`."""
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def open_input(path: str | Path) -> Iterator[BinaryIO]:
    if path == "":
        raise BadInput("the name of an input file is empty. If a shell variable gives it, set that variable.")
    try:
        file = open(user_path(path), "rb")  # noqa: SIM115
    except FileNotFoundError:
        raise BadInput(f"{path}: there is no such file. Check the path.") from None
    except IsADirectoryError:
        raise BadInput(f"{path} is a folder. Name a file in it.") from None
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: cannot read it: {error}") from None
    with file:
        yield file


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write a file atomically: a reader never sees half of it, and a failure leaves the old file as it was.

    With `sync`, the data is on the disk before the file gets its name, so that this also holds after a power cut.
    """
    if path.exists() and not path.is_file():  # such as /dev/stdout
        with open(path, "wb") as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name[:200]}.{os.getpid()}")
    try:
        with open(draft, "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_bytes(folder: Path, name: str, data: bytes) -> None:
    """As `replacing`, for a file of our own in a rollout's folder. It is written often, so it spares the checks."""
    path, draft = f"{folder}/{name}", f"{folder}/.{name}.{os.getpid()}"
    try:
        with open(draft, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def replace_tail(fd: int, offset: int, data: bytes) -> None:
    """Make `data` the content of a file from `offset` on. If that fails, as on a full disk, the old content is back."""
    size = os.lseek(fd, 0, os.SEEK_END)
    old = os.pread(fd, size - offset, offset) if size > offset else b""
    try:
        written = 0
        while written < len(data):
            written += os.pwrite(fd, data[written:], offset + written)
    except OSError:
        os.ftruncate(fd, offset + len(old))
        os.pwrite(fd, old, offset)  # this needs no new space
        raise
    if len(data) < len(old):
        os.ftruncate(fd, offset + len(data))


def sha256_of(file: BinaryIO) -> str:
    file.seek(0)
    return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()


def too_deep(value: Any, depth: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(too_deep(each, depth - 1) for each in inner if isinstance(each, dict | list))


def read_records(path: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (place, record) for each record of a parquet or JSON Lines file. A place reads like "line 3"."""
    with open_input(path) as file:
        yield from records_in(file, str(path))


def records_in(file: BinaryIO, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Like `read_records`, for an open file. The format is detected from the content."""
    if not file.seekable():
        raise BadInput(f"{name} is a pipe, and can be read only once. Save it to a file.")
    file.seek(0)
    head = file.read(4)
    file.seek(0)
    if head == b"PAR1":
        return _parquet(file, name)
    if name.lower().endswith(".parquet") and head[:1] != b"{":
        raise BadInput(f"{name} is not a parquet file. Write or download it again.")
    return _json_lines(file, name, json.detect_encoding(head))


def _parquet(file: BinaryIO, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(batch_size=32, use_threads=False):
            for record in batch.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield f"row {number}", record
    except (pyarrow.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise BadInput(f"{name} is a damaged parquet file ({error}). Write or download it again.") from None


def _json_lines(file: BinaryIO, name: str, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    text = io.TextIOWrapper(file, encoding=encoding, errors="surrogateescape")
    number = 0
    try:
        while line := text.readline(MAX_LINE + 1):
            number += 1
            if len(line) > MAX_LINE:
                raise BadInput(f"{name}, line {number}: longer than the limit of {MAX_LINE >> 20} MiB.")
            if line := line.strip().strip("\ufeff\x1a"):
                yield f"line {number}", _json_record(line, f"{name}, line {number}")
    except UnicodeError:
        raise BadInput(f"{name}, after line {number}: not valid {encoding} text. Save it as UTF-8.") from None
    finally:
        if not file.closed:
            text.detach()


def _json_record(line: str, place: str) -> dict[str, Any]:
    try:
        record = orjson.loads(line.encode())
    except UnicodeEncodeError:
        raise BadInput(f"{place}: not UTF-8 text. The file must be parquet, or JSON Lines saved as UTF-8.") from None
    except orjson.JSONDecodeError as error:
        raise BadInput(
            f"{place}: not valid JSON at column {error.colno} ({error.msg}). JSON Lines has one whole object a line."
        ) from None
    if not isinstance(record, dict):
        raise BadInput(f"{place}: not a JSON object. JSON Lines has one object a line, with no list around them.")
    if too_deep(record):
        raise BadInput(f"{place}: nested more than {MAX_DEPTH} deep. Flatten it.")
    return record
