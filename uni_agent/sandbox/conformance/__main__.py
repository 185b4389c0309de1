"""Run the conformance checks on one provider. They start about two dozen sandboxes, a few at a time at most."""

from __future__ import annotations

import argparse
import asyncio
import sys
import time

import orjson

from uni_agent.errors import BadInput, Fault, Wrecked
from uni_agent.sandbox import FileError, SandboxSpec, load_provider
from uni_agent.sandbox.conformance import CHECKS
from uni_agent.schema import parse

TIMEOUT = 1800


async def run(args: argparse.Namespace) -> int:
    provider = load_provider(args.provider)
    options = parse(provider.Config, args.kwargs, "--kwargs")
    spec = SandboxSpec(args.provider, args.image, lifetime=TIMEOUT, label="conformance", options=options)
    provider.validate(spec)
    await provider.preflight(spec)
    failed = False
    for name in args.only or CHECKS:
        began = time.monotonic()
        try:
            async with asyncio.timeout(TIMEOUT):
                await CHECKS[name](spec)
            print(f"ok      {name} ({time.monotonic() - began:.1f} s)", flush=True)
        except (AssertionError, Fault, Wrecked, FileError, TimeoutError) as error:
            print(f"FAILED  {name}: {type(error).__name__}: {error}", flush=True)
            failed = True
    return int(failed)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m uni_agent.sandbox.conformance", description=__doc__)
    parser.add_argument("provider", help="a provider's name, or package.module:Class")
    parser.add_argument("--image", help="an image with bash and coreutils (default: the provider's)")
    parser.add_argument("--kwargs", type=orjson.loads, default={}, metavar="JSON", help="the provider's sandbox_kwargs")
    parser.add_argument(
        "--only", nargs="+", choices=list(CHECKS), metavar="CHECK", help=f"run only these: {', '.join(CHECKS)}"
    )
    return parser


def main() -> int:
    try:
        return asyncio.run(run(make_parser().parse_args()))
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
