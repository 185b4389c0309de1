"""Try what a run needs before money is spent: give it the run's own flags. It writes no logs and scores nothing."""

from __future__ import annotations

import argparse

from uni_agent.cli import flags, run, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    import asyncio
    import signal

    from uni_agent.batch.api import make_backend
    from uni_agent.batch.doctor import Doctor

    doctor = Doctor(make_backend(flags.given(args)), lambda line: text.show([line]))

    async def examine() -> int:
        """SIGTERM stops its sandbox, as Ctrl-C does."""
        task = asyncio.ensure_future(doctor.examine())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        return asyncio.run(examine())
    except asyncio.CancelledError:
        return 130
