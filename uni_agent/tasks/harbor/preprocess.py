"""Turn a folder of Harbor task folders into the rows that `uni-agent run` takes."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uni_agent.errors import BadInput
from uni_agent.tasks import preprocessing
from uni_agent.tasks.harbor.archive import Unsupported
from uni_agent.tasks.harbor.folder import convert

FILE_NAME = "harbor.parquet"
MAX_TOTAL = 1 << 30  # of all rows' packed files: they are written from memory, and Arrow's text columns end at 2 GiB


def read_rows(args: argparse.Namespace) -> list[dict[str, Any]]:
    """A folder that is not a valid task is skipped. One that is not supported is skipped only on request."""
    root, total = Path(os.path.abspath(os.path.expanduser(args.tasks_dir))), 0
    rows, invalid, unsupported, unused = [], [], [], defaultdict[str, list[str]](list)
    for folder in preprocessing.with_progress(_folders(root)):
        try:
            _check_name(folder)
            row, keys = convert(folder, f"harbor/{root.name}", args.timeout_multiplier)
        except Unsupported as features:
            unsupported.append(f"{folder}: not supported: {features}")
        except BadInput as problem:
            invalid.append(f"{folder}: {problem}" if folder.name.isprintable() else str(problem))
        except OSError as error:
            invalid.append(f"{folder}: cannot read {error.filename}: {error.strerror}.")
        else:
            rows.append(row)
            for key in keys:
                unused[key].append(folder.name)
            total += sum(len(str(field)) for field in row["extra_info"]["tools_kwargs"]["task"]["metadata"].values())
        if total > MAX_TOTAL:
            raise BadInput(f"the tasks of {root} pack to more than {MAX_TOTAL >> 30} GiB. Split the folder.")
        if len(rows) == args.max_instances:
            break
    if unsupported and not args.skip_unsupported:
        _refuse(invalid + unsupported, "Add --skip-unsupported to leave out the tasks that are not supported.")
    if not rows:
        _refuse(invalid + unsupported, f"{root} has no valid task that is supported.")
    for line in invalid + unsupported:
        print(f"Skipped {line}")
    if skipped := len(invalid + unsupported):
        reasons = f"{len(invalid)} not valid, {len(unsupported)} not supported"
        print(f"Skipped {skipped} of {skipped + len(rows)} folders: {reasons}")
    for key, names in unused.items():
        more = f" and {len(names) - 3} more" * (len(names) > 3)
        print(f"warning: {key} has no effect here (task.toml of {', '.join(names[:3])}{more})", file=sys.stderr)
    return rows


def _folders(root: Path) -> list[Path]:
    try:
        if (root / "task.toml").exists() or (root / "instruction.md").exists():
            folders = [root]
        else:
            folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))
    except OSError as error:
        raise BadInput(f"--tasks-dir {root}: {error.strerror}. Give a folder of task folders.") from None
    if not folders:
        raise BadInput(f"--tasks-dir {root} holds no task folders. Check the path.")
    _check_name(root)
    return folders


def _check_name(folder: Path) -> None:
    if not folder.name.isprintable():
        raise BadInput(f"the name {str(folder)!a} is not printable UTF-8 text. Rename the folder.")


def _refuse(problems: list[str], advice: str) -> None:
    lines = [f"  {line}" for line in problems]
    raise BadInput("\n".join(["nothing was written, because of these folders:", *lines, advice]))


def _factor(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.001 <= float(text) <= 1000:
            return float(text)
    raise argparse.ArgumentTypeError("must be a number from 0.001 to 1000")


def make_parser() -> argparse.ArgumentParser:
    parser = preprocessing.make_parser(__package__, __doc__, FILE_NAME)
    parser.add_argument("--tasks-dir", required=True, metavar="DIR", help="a folder of task folders, or one task")
    parser.add_argument("--skip-unsupported", action="store_true", help="leave out and list the tasks that cannot run")
    parser.add_argument(
        "--timeout-multiplier",
        type=_factor,
        default=1,
        metavar="X",
        help="multiply each task's timeout_sec, for the agent and the tests, by this",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    return preprocessing.run(lambda: read_rows(args), args.local_save_dir, FILE_NAME)


if __name__ == "__main__":
    sys.exit(main())
