"""A run from Python."""

from __future__ import annotations

import asyncio
import concurrent.futures
from typing import Any

from uni_agent.batch.backend import Backend
from uni_agent.batch.launch import Launch
from uni_agent.batch.options import RunOptions, parse_options
from uni_agent.errors import BadInput

GATEWAY_OPTIONS = {
    "model_path",
    "engine",
    "engine_url",
    "tool_parser",
    "gateway_count",
    "max_model_len",
    "chat_template",
}


def make_backend(given: dict[str, Any]) -> Backend:
    given = {name: value for name, value in given.items() if value is not None}
    if not given.keys() & GATEWAY_OPTIONS:
        return Backend(parse_options(RunOptions, given))
    if "base_url" in given:
        flag = min(given.keys() & GATEWAY_OPTIONS).replace("_", "-")
        raise BadInput(f"--base-url names a model API, and --{flag} is for a run through gateways. Give one of them.")
    from uni_agent.service.gateways.backend import GatewayBackend, GatewayOptions

    return GatewayBackend(parse_options(GatewayOptions, given))


def new_loop() -> asyncio.AbstractEventLoop:
    import uvloop

    return uvloop.new_event_loop()


def run_blocking(given: dict[str, Any]) -> dict[str, Any]:
    """The run has a thread and a loop of its own, so that it also works where a loop is running, as in a notebook."""
    launch = Launch(make_backend(given))
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner(loop_factory=new_loop)
        loop = thread.submit(runner.get_loop).result()
        task = loop.create_task(launch.run())
        try:
            return thread.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.submit(runner.close)
