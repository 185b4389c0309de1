"""Run an agent on rows of tasks, on an engine that verl starts, by the path that training takes."""

from __future__ import annotations

import argparse

from uni_agent.cli import flags
from uni_agent.cli.drive import drive
from uni_agent.framework.job import VerlJob
from uni_agent.framework.options import VerlOptions
from uni_agent.service.options import parse_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, VerlOptions, without=("base_url", "model", "api_key", "engine_url", "chat_template"))


def main(args: argparse.Namespace) -> int:
    return drive(VerlJob(parse_options(VerlOptions, flags.given(args))), args.argv)
