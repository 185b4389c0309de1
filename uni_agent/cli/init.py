"""Write the quickstart's task configs and Ray's runtime_env.yaml into a folder. No file is overwritten."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from uni_agent.cli import text
from uni_agent.errors import BadInput
from uni_agent.files import user_path

PACKAGE = Path(__file__).resolve().parents[1]
# The files are kept in examples/. Building a wheel copies them into the package (see pyproject.toml).
IN_WHEEL, IN_CLONE = PACKAGE / "examples", PACKAGE.parent / "examples"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir", nargs="?", default=".", metavar="DIR", help="where to write (default: the current folder)"
    )
    parser.add_argument(
        "--examples", action="store_true", help="write the whole examples/ folder that the docs refer to instead"
    )


def main(args: argparse.Namespace) -> int:
    files = _files(args.examples)
    if not files:
        raise BadInput(f"this installation lacks the examples in {IN_WHEEL}. Install the package again.")
    try:
        for name, source in files.items():
            target = user_path(args.dir) / name
            target.parent.mkdir(parents=True, exist_ok=True)
            text.show([f"Wrote {target}" if _copy(source, target) else f"Kept {target}, which exists"])
    except FileExistsError as error:
        raise BadInput(f"{error.filename} is not a folder. Name a folder, which need not exist yet.") from None
    except BrokenPipeError:
        raise
    except (OSError, RuntimeError) as error:
        raise BadInput(f"cannot write into {args.dir}: {error}. Name a folder that you can write.") from None
    return 0


def _files(whole: bool) -> dict[Path, Path]:
    """The files to copy, by their paths in the new folder."""
    examples = IN_WHEEL if IN_WHEEL.is_dir() else IN_CLONE
    if not whole:
        return {Path(path.name): path for path in sorted(examples.glob("quickstart/inference/*.yaml"))}
    paths = (path for path in sorted(examples.rglob("*")) if path.is_file() and path.parent.name != "__pycache__")
    return {path.relative_to(examples.parent): path for path in paths}


def _copy(source: Path, path: Path) -> bool:
    """Write a new file, whole or not at all. Return False if the name is taken."""
    content, mode = source.read_bytes(), 0o666 | source.stat().st_mode & 0o111  # a script stays executable
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
    except FileExistsError:
        return False
    except OSError:
        path.unlink(missing_ok=True)  # a later `init` would keep half a file
        raise
    return True
