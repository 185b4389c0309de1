"""Browse the runs of a log folder in a local web page, live while they go on."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from uni_agent.cli import text
from uni_agent.errors import BadInput

if TYPE_CHECKING:
    from uni_agent.viewer.server import Viewer

USUAL_PORT = 8642


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_log_dir(parser)
    parser.add_argument("--port", type=int, metavar="P", help=f"on 127.0.0.1 ({USUAL_PORT}, or else a free one)")
    parser.add_argument("--run-id", metavar="R", help="print the link to this run, not to the list of runs")


def main(args: argparse.Namespace) -> int:
    from uni_agent.results import journal

    log_dir = text.log_dir(args.log_dir, args.run_id)
    page = "" if args.run_id is None else f"#/run/{journal.read_run(log_dir, args.run_id).run_id}"
    with _listen(log_dir, args.port) as viewer:
        text.show([f"The viewer is at {viewer.url}/{page}", "Ctrl-C stops it."])
        viewer.serve_forever()
    return 0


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
