"""Run rollouts for clients over HTTP, such as a trainer. UNI_AGENT_ADMIN_KEY holds the key that they must send."""

from __future__ import annotations

import argparse
import asyncio
import os
import signal

from uni_agent.batch.blocking import new_loop
from uni_agent.cli import flags
from uni_agent.cli.progress import log_to_terminal
from uni_agent.errors import BadInput
from uni_agent.serve.options import ServeOptions
from uni_agent.serve.routes import Routes
from uni_agent.service.metrics import listening
from uni_agent.service.mode import Mode, endpoints_for
from uni_agent.service.options import parse_options
from uni_agent.service.service import Service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, ServeOptions)


def main(args: argparse.Namespace) -> int:
    options = parse_options(ServeOptions, flags.given(args))
    if not (key := os.environ.get("UNI_AGENT_ADMIN_KEY", "").strip()):
        raise BadInput("Set UNI_AGENT_ADMIN_KEY to a secret of your choice. Clients send it as a bearer token.")
    with log_to_terminal(), asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(_until_signalled(options, key))


async def _until_signalled(options: ServeOptions, key: str) -> int:
    serving = asyncio.create_task(_serve(options, key))
    statuses: list[int] = []

    def stop(status: int) -> None:
        if not statuses:  # a second signal must not cut the removal of the sandboxes short
            statuses.append(status)
            serving.cancel()

    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 0), (signal.SIGHUP, 0)):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, status)
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()
    return statuses[0]


async def _serve(options: ServeOptions, key: str) -> None:
    async with (
        Service(options.task_config, Mode(options, endpoints_for(options))) as service,
        listening(Routes(service, options, key).app(), options.host, options.port, "--port") as url,
    ):
        print(f"Serving rollouts on {url}", flush=True)
        await asyncio.Event().wait()
