"""Writes rows to parquet or JSON Lines, by the file's suffix, a few at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from uni_agent.errors import BadInput
from uni_agent.files import replacing
from uni_agent.results.outputs import Input, checked_output

Rows = Iterable[dict[str, Any]]
ROWS_AT_ONCE = 16
ROW_GROUP_BYTES = 32 << 20


def output_path(given: str, inputs: Iterable[Input]) -> Path:
    if Path(given).suffix.lower() not in (".parquet", ".jsonl"):
        raise BadInput(f"--output {given!r}: give a name that ends in .parquet or .jsonl.")
    return checked_output("--output", given, inputs)


def write_table(path: Path, rows: Rows, schema: Callable[[], Any]) -> None:
    """`schema` gives the Arrow schema, and is called only for parquet. A failure leaves the old file as it was."""
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            if path.suffix.lower() == ".parquet":
                _write_parquet(file, rows, schema)
            else:
                file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
    except OSError as error:
        raise BadInput(f"--output {path}: {error.strerror}. Choose a file that can be written.") from None
    except orjson.JSONEncodeError as error:
        raise BadInput(f"--output {path}: a row has a value that JSON cannot hold ({error}). Write parquet.") from None


def schema_of(rows: Rows) -> Any:
    """An Arrow schema that fits all these rows."""
    import pyarrow

    schema = pyarrow.schema([])
    for batch in _batches(rows):
        found = pyarrow.schema(pyarrow.array(batch).type)
        schema = pyarrow.unify_schemas([schema, found], promote_options="permissive")
    return schema


def _write_parquet(file: BinaryIO, rows: Rows, make_schema: Callable[[], Any]) -> None:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetWriter(file, schema := make_schema(), compression="zstd") as writer:
            group, size = [], 0
            for batch in _batches(rows):
                group.append(pyarrow.RecordBatch.from_pylist(batch, schema))
                if (size := size + group[-1].nbytes) > ROW_GROUP_BYTES:
                    writer.write_table(pyarrow.Table.from_batches(group))
                    group, size = [], 0
            writer.write_table(pyarrow.Table.from_batches(group, schema))
    except (pyarrow.ArrowException, OverflowError) as error:
        raise BadInput(f"--output: parquet cannot hold these rows ({error}). Write a .jsonl file.") from None


def _batches(rows: Rows) -> Iterator[list[dict[str, Any]]]:
    left = iter(rows)
    return iter(lambda: list(itertools.islice(left, ROWS_AT_ONCE)), [])
