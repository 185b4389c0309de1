"""Write the quickstart's task configs and Ray's runtime_env.yaml into a folder. No file is overwritten."""

from __future__ import annotations

import argparse
from pathlib import Path

from uni_agent.cli import text
from uni_agent.errors import BadInput

PACKAGE = Path(__file__).resolve().parents[1]
# The files are kept in examples/. Building a wheel copies them into the package (see pyproject.toml).
IN_WHEEL, IN_CLONE = PACKAGE / "quickstart", PACKAGE.parent / "examples/quickstart/inference"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir", nargs="?", default=".", metavar="DIR", help="where to write (default: the current folder)"
    )


def main(args: argparse.Namespace) -> int:
    sources = sorted((IN_WHEEL if IN_WHEEL.is_dir() else IN_CLONE).glob("*.yaml"))
    if not sources:
        raise BadInput(f"this installation lacks the quickstart's files in {IN_WHEEL}. Install the package again.")
    try:
        folder = Path(args.dir).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        for source in sources:
            target = folder / source.name
            text.show([f"Wrote {target}" if _create(target, source.read_bytes()) else f"Kept {target}, which exists"])
    except FileExistsError:
        raise BadInput(f"{args.dir} is not a folder. Name a folder, which need not exist yet.") from None
    except BrokenPipeError:
        raise
    except (OSError, RuntimeError) as error:
        raise BadInput(f"cannot write into {args.dir}: {error}. Name a folder that you can write.") from None
    return 0


def _create(path: Path, content: bytes) -> bool:
    """Write a new file, whole or not at all. Return False if the name is taken."""
    try:
        with open(path, "xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    except OSError:
        path.unlink(missing_ok=True)  # a later `init` would keep half a file
        raise
    return True
