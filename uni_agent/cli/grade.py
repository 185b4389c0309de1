"""Score a SWE-bench predictions file from any agent. It is a run like any other, with no model calls."""

from __future__ import annotations

import argparse

from uni_agent.batch.grade import GradeJob, GradeOptions
from uni_agent.cli import flags
from uni_agent.cli.drive import drive
from uni_agent.service.options import GatewayOptions, parse_options

FOR_A_MODEL = (
    "base_url",
    "model",
    "api_key",
    "cache_tokens",
    "price_input",
    "price_cached",
    "price_output",
    "max_cost",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, GradeOptions, without=("n", *FOR_A_MODEL, *GatewayOptions.model_fields))


def main(args: argparse.Namespace) -> int:
    return drive(GradeJob(parse_options(GradeOptions, flags.given(args))), args.argv)
