"""Run an agent on rows of tasks, each in its own sandbox, and score it. Environment variables are in brackets."""

from __future__ import annotations

import argparse

from uni_agent.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_batch_flags(parser)
    flags.add_endpoint_flags(parser)
    flags.add_gateway_flags(parser)


def main(args: argparse.Namespace) -> int:
    from uni_agent.batch.api import make_backend
    from uni_agent.cli.drive import drive

    return drive(make_backend(flags.given(args)), args.argv)
