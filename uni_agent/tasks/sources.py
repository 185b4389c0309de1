"""Stream the records of a data set: from Hugging Face, from a folder laid out like one, or from a file."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import ijson

from uni_agent.errors import BadInput
from uni_agent.files import MAX_DEPTH, open_input, records_in, too_deep, user_path

Records = Iterator[tuple[str, dict[str, Any]]]

_FILE_SUFFIXES = (".parquet", ".jsonl", ".json")
_OTHER_SOURCES = "Check --split, or give --dataset a parquet, JSON or JSON Lines file."


def is_published(source: str) -> bool:
    """Whether `source` is the name of a Hugging Face data set, and not a path."""
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(_FILE_SUFFIXES)
    return bool(is_name) and not os.path.exists(source)


def files_of(source: str, split: str) -> list[Path]:
    # The `datasets` library knows more layouts, but it adds 125 MB to an install (with pandas and numpy), takes 0.8 s
    # to import and needs pyarrow 24. These patterns cover the layouts that the hub itself writes.
    patterns = [f"{folder}{split}{end}.parquet" for folder in ("", "*/") for end in ("", "-*", "/*")]
    path = _download(source, patterns) if is_published(source) else user_path(source)
    if not is_published(source) and not os.path.isdir(path):
        return [path]
    if files := sorted({file for pattern in patterns for file in path.glob(pattern)}):
        return files
    raise BadInput(f"{source} has no split `{split}` in parquet. {_OTHER_SOURCES}")


def _download(name: str, patterns: list[str]) -> Path:
    """Download a split, or find it in the cache if the hub cannot be reached."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        return Path(snapshot_download(name, repo_type="dataset", allow_patterns=patterns))
    except RepositoryNotFoundError:
        raise BadInput(
            f"'{name}' is neither a file nor a Hugging Face data set that you can read. "
            "Check --dataset, and set HF_TOKEN if the data set is private."
        ) from None
    except Exception as error:  # noqa: BLE001  (which HTTP client's errors come through depends on the hub's version)
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise BadInput(
            f"cannot download the data set '{name}' from Hugging Face ({reason}). Check the network, set HF_ENDPOINT "
            "to a mirror, or give --dataset a local parquet, JSON or JSON Lines file."
        ) from None


def parquet_shape(path: Path) -> tuple[int, set[str]] | None:
    """The number of rows and the columns of a parquet file. For any other file, `read` reads it or says why not."""
    import pyarrow
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path) if os.path.isfile(path) else None
        return metadata and (metadata.num_rows, set(metadata.schema.to_arrow_schema().names))
    except (pyarrow.ArrowException, OSError, UnicodeError):
        return None


def read(path: Path) -> Iterator[tuple[str, dict[str, Any], float]]:
    """Yield each record of a file after its place, and before the share of the file that has been read."""
    shape = parquet_shape(path)
    with open_input(path) as file:
        size = os.fstat(file.fileno()).st_size
        for number, (place, record) in enumerate(_records(file, str(path)), 1):
            yield f"{path}, {place}", record, number / shape[0] if shape else file.tell() / max(size, 1)


def _records(file: BinaryIO, name: str) -> Records:
    if file.seekable():
        head = file.read(4096)
        file.seek(0)
        encoding = json.detect_encoding(head)
        if head.decode(encoding, "replace").lstrip().startswith("["):
            return _json_list(file, name, encoding)
    return records_in(file, name)


def _json_list(file: BinaryIO, name: str, encoding: str) -> Records:
    number = 0
    try:
        # Only `read` converts the text to UTF-8, so ijson must not find the file's other methods.
        utf8 = SimpleNamespace(read=codecs.EncodedFile(file, "utf-8", encoding).read)
        items = ijson.items(utf8, "item", use_float=True)
        for number, record in enumerate(items, 1):
            if not isinstance(record, dict):
                raise BadInput(f"{name}, row {number}: not a JSON object. The list must hold one object for each row.")
            if too_deep(record):
                raise BadInput(f"{name}, row {number}: nested more than {MAX_DEPTH} deep. Flatten it.")
            yield f"row {number}", record
    except UnicodeError:
        raise BadInput(f"{name}, after row {number}: not valid {encoding} text. Save it as UTF-8.") from None
    except ijson.JSONError as error:
        reason = re.split(r"\n|\\n", str(error))[0].removeprefix("b'")  # the rest quotes the file
        raise BadInput(f"{name}, after row {number}: not a valid JSON list ({reason}). Correct it there.") from None
