"""Check what a run needs before you spend money. It takes the flags of `run`, writes no logs and scores nothing."""

from __future__ import annotations

import argparse

from uni_agent.cli import flags, run, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    import asyncio
    import signal

    from uni_agent.batch.doctor import Doctor
    from uni_agent.batch.job import Job
    from uni_agent.cli.progress import log_to_terminal

    doctor = Doctor(Job.of(flags.given(args)), lambda line: text.show([line]))

    async def run() -> int:
        """SIGTERM stops its sandbox, as Ctrl-C does."""
        task = asyncio.ensure_future(doctor.run())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        with log_to_terminal():
            return asyncio.run(run())
    except asyncio.CancelledError:
        return 130
