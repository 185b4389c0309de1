"""Serve a scripted model, to test tasks with. It replays a script, and its score means nothing."""

from __future__ import annotations

import argparse
import threading

from uni_agent.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--script", required=True, metavar="FILE", help="the conversations to replay, as YAML")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=0, help="the port to listen on (default: a free one)")


def main(args: argparse.Namespace) -> int:
    from uni_agent.scripted import Script, ScriptedModel

    script = Script.load(args.script)
    try:
        with ScriptedModel(script, host=args.host, port=args.port) as model:
            print(model.base_url, flush=True)
            threading.Event().wait()
    except (OSError, OverflowError) as error:
        raise BadInput(f"cannot listen on {args.host}:{args.port}: {error}. Choose another --port.") from None
    return 0
