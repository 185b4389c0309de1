"""Run an agent on rows of tasks, each in its own sandbox, and score it."""

from __future__ import annotations

import argparse

from uni_agent.batch.job import Job
from uni_agent.batch.options import RunOptions
from uni_agent.cli import flags
from uni_agent.cli.drive import drive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, RunOptions)


def main(args: argparse.Namespace) -> int:
    return drive(Job.of(flags.given(args)), args.argv)
