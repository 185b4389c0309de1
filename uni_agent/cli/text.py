"""Text output for the commands that read runs. Control characters from tasks and models are never printed."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from uni_agent.errors import BadInput
from uni_agent.files import user_path
from uni_agent.results.result import printable


def add_log_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log-dir", metavar="D", help="the folder that the runs wrote to [env: UNI_AGENT_LOG_DIR]")


def log_dir(given: str | None, run_id: str | None = None) -> Path:
    from uni_agent.results.default_folder import check_not_left_behind, default_log_dir

    name = default_log_dir() if given is None else given
    check_not_left_behind(Path(name), run_id)
    try:
        if name and (folder := user_path(name)).is_dir():
            return folder
    except OSError as error:
        raise BadInput(f"--log-dir {name[:200]!r} cannot be read: {error}.") from None
    raise BadInput(f"--log-dir {name!r} is not a folder. Give the one that `uni-agent run` wrote to.")


def show(lines: Iterable[str], file: TextIO | None = None) -> None:
    file = file or sys.stdout
    text = "".join(printable(line) + "\n" for line in lines)
    file.write(text.encode(file.encoding or "utf-8", "backslashreplace").decode(file.encoding or "utf-8"))
    file.flush()


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def table(rows: Sequence[Sequence[object]], left: int = 1) -> list[str]:
    """The lines of a table. The first `left` columns are aligned left, and the rest right.

    `rich.table` takes 47 ms to import and 1 ms for each row, which would add 0.1 s to every `report`.
    """
    cells = [[f"{cell:,}" if isinstance(cell, int) else cut(str(cell), 100) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        (cell.ljust(widths[at]) if at < left else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in cells
    )
    return ["  ".join(row).rstrip() for row in aligned]
