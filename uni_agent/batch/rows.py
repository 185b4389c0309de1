"""A run's rows, from a file or from a program's list. Either can be read several times."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import orjson

from uni_agent import files
from uni_agent.config.values import checked_row
from uni_agent.errors import BadInput


class FileRows:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        self._file = file
        self._stamp = self._size_and_time()

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield (place in the file, row) for each row."""
        for record in files.records_in(self._file, self.name):
            if self._size_and_time() != self._stamp:
                raise BadInput(f"{self.name} was changed while the run read it")
            yield record

    def sha256(self) -> str:
        return files.sha256_of(self._file)

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


class ListRows:
    name = "the list of rows"

    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows = [checked_row(row, f"{self.name}, row {number}") for number, row in enumerate(rows, 1)]

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((f"row {number}", row) for number, row in enumerate(self._rows, 1))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for place, row in self:
            try:
                digest.update(orjson.dumps(row, repr, orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS))
            except TypeError as error:
                raise BadInput(f"{self.name}, {place}: {error}. Give such a value as text.") from None
        return digest.hexdigest()


Rows = FileRows | ListRows


@contextlib.contextmanager
def open_rows(source: object) -> Iterator[Rows]:
    if isinstance(source, str):
        with files.open_input(source) as file:
            yield FileRows(file, source)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        yield ListRows(source)
    else:
        raise BadInput(f"the rows must be a path or a list of dicts, not a {type(source).__name__}.")
