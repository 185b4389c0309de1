"""What the preprocess commands of task families share: their flags, the parquet file and the exit status."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from uni_agent.errors import BadInput
from uni_agent.files import replacing, user_path

Item = TypeVar("Item")


def make_parser(package: str | None, description: str | None, file_name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {package}.preprocess", description=description)
    parser.add_argument("--local-save-dir", required=True, metavar="DIR", help=f"where to write {file_name}")
    parser.add_argument("--max-instances", type=count, metavar="N", help="keep only the first N rows")
    return parser


def with_progress(items: Sequence[Item]) -> Iterable[Item]:
    return track(items, "Preparing rows", console=Console(stderr=True))


def run(read_rows: Callable[[], list[dict[str, Any]]], folder: str, file_name: str) -> int:
    target = user_path(folder) / file_name
    try:
        rows = read_rows()
        write_rows(rows, target)
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(f"Wrote {len(rows)} row{'s' * (len(rows) != 1)} to {target}")
    return 0


def write_rows(rows: list[dict[str, Any]], target: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    except OSError as error:
        raise BadInput(f"cannot write {target}: {error.strerror or error}. Choose another --local-save-dir.") from None


def count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,17}", text):
        raise argparse.ArgumentTypeError("must be a whole number from 1 up")
    return int(text)
