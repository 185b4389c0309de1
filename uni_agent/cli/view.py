"""Browse the runs of a log folder in a local web page, live while they go on."""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from uni_agent.cli import text
from uni_agent.errors import BadInput, choices
from uni_agent.files import user_path

if TYPE_CHECKING:
    from uni_agent.viewer.server import Viewer

USUAL_PORT = 8642


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_log_dir(parser)
    parser.add_argument("--port", type=int, metavar="P", help=f"on 127.0.0.1 ({USUAL_PORT}, or else a free one)")
    parser.add_argument("--run-id", metavar="R", help="print the link to this run, not to the list of runs")


def main(args: argparse.Namespace) -> int:
    from uni_agent.results import layout

    log_dir = _log_dir(args.log_dir, args.run_id)
    page = "" if args.run_id is None else f"#/run/{layout.check_run_id(args.run_id)}"
    notes = []
    if not log_dir.exists():
        notes.append(f"{log_dir} does not exist yet. The page waits for a run to create it.")
    elif args.run_id is not None and args.run_id not in (known := layout.run_ids(log_dir)):
        notes.append(f"{log_dir} has no run '{args.run_id}' yet. The page waits for it. {choices(args.run_id, known)}")
    with _listen(log_dir, args.port) as viewer:
        text.show([f"The viewer is at {viewer.url}/{page}", *notes, "Ctrl-C stops it."])
        viewer.serve_forever()
    return 0


def _log_dir(given: str | None, run_id: str | None) -> Path:
    """Unlike the other commands, this one takes a folder that a run has yet to create."""
    if name := os.environ.get("UNI_AGENT_LOG_DIR") if given is None else given:
        folder = user_path(name)
        try:
            folder.stat()
        except FileNotFoundError:
            return folder
        except OSError:
            pass  # `text.log_dir` says what is wrong
    return text.log_dir(given, run_id)


def _listen(log_dir: Path, port: int | None) -> Viewer:
    from uni_agent.viewer.server import Viewer

    if port is None:
        with contextlib.suppress(OSError):
            return Viewer(log_dir, USUAL_PORT)
    elif not 0 <= port <= 65535:
        raise BadInput("--port must be from 0 to 65535.")
    try:
        return Viewer(log_dir, port or 0)
    except OSError as error:
        raise BadInput(f"--port {port or 0}: {error.strerror}. Choose another, or 0 for any free one.") from None
