"""Serve chat APIs in front of an inference engine, and record the exact tokens of each session."""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from uni_agent.errors import BadInput
from uni_agent.limits import lift_file_limit

if TYPE_CHECKING:
    from uni_agent.gateway import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "UNI_AGENT_ADMIN_KEY holds the key to the admin routes, and UNI_AGENT_ENGINE_KEY the engine's."
    add = parser.add_argument
    add("--model-path", required=True, metavar="M", help="the checkpoint: a Hugging Face id or a folder")
    add("--tool-parser", help="a vLLM parser's name or module:Class (default: chosen from the checkpoint)")
    add("--engine", default="vllm", help="the inference engine: vllm (the default), sglang, cpu or module:Class")
    add("--engine-url", action="append", default=[], metavar="URL", help="an engine's root URL; one for each replica")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=0, help="the port to listen on; 0, the default, takes a free one")
    add("--max-model-len", type=int, metavar="N", help="use a context length below the engine's")
    add("--chat-template", metavar="FILE", help="a Jinja template to use in place of the checkpoint's")
    add(
        "--session-ttl",
        type=float,
        default=4 * 3600,
        metavar="S",
        help="drop a session after this many idle seconds (default: %(default)s)",
    )


def main(args: argparse.Namespace) -> int:
    import asyncio
    import logging

    import uvloop

    from uni_agent.gateway import Settings

    admin_key = os.environ.get("UNI_AGENT_ADMIN_KEY", "").strip()
    if not admin_key:
        raise BadInput("Set UNI_AGENT_ADMIN_KEY to a secret of your choice. It opens the routes that manage sessions.")
    settings = Settings(
        model_path=args.model_path,
        tool_parser=args.tool_parser,
        engine=args.engine,
        engine_urls=tuple(args.engine_url),
        engine_key=os.environ.get("UNI_AGENT_ENGINE_KEY", "").strip() or None,
        admin_key=admin_key,
        host=args.host,
        port=args.port,
        max_model_len=args.max_model_len,
        chat_template=args.chat_template,
        session_ttl=args.session_ttl,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    lift_file_limit()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(_serve(settings))


async def _serve(settings: Settings) -> int:
    import asyncio
    import signal

    from uni_agent.gateway import Gateway

    async with Gateway(settings) as gateway:
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 0)):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, status)
        print(f"The gateway listens on {gateway.url}", flush=True)
        return await signals.get()
