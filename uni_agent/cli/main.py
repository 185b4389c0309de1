"""Pick the command and import only its module, which has `add_arguments(parser)` and `main(args)`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from uni_agent.errors import BadInput, choices
from uni_agent.executors.ray.needs import missing_packages
from uni_agent.limits import collect_cycles_rarely
from uni_agent.version import __version__

COMMANDS = {
    "init": "write the quickstart's task configs, or all examples, into a folder",
    "demo": "run a few bundled bugs in real sandboxes",
    "run": "run an agent on rows of tasks and score it",
    "run-verl": "run and score an agent on an engine that verl starts",
    "serve": "run rollouts for a trainer, over HTTP",
    "status": "show what each rollout of a live run is doing",
    "stop": "end some rollouts of a live run",
    "doctor": "check a run's credentials, image, sandbox and endpoint",
    "report": "list runs, or show the figures of one",
    "view": "browse runs in a local web page",
    "compare": "pair two runs by task and test the difference",
    "regrade": "grade a run's saved patches again",
    "grade": "score a SWE-bench predictions file",
    "select": "keep the rows whose resolve rate lies in a range",
    "export": "write rollouts as fine-tuning data",
    "shell": "open a row's sandbox",
    "images": "pull container images for the local provider",
    "clean": "remove the sandboxes that a killed run left",
    "gateway": "serve chat APIs over a token engine, and keep exact trajectories",
    "scripted-model": "serve a scripted model, to test tasks with",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    collect_cycles_rarely()
    try:
        return _dispatch(words)
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:  # a clone that is run without being installed
        print(f"error: {missing_packages(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has gone, as in `uni-agent report | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print("usage: uni-agent COMMAND [--help]\n")
        print("\n".join(f"  {name:16}{summary}" for name, summary in COMMANDS.items()))
        return 0 if words else 2
    name = words[0]
    if name == "--version":
        print(f"uni-agent {__version__}")
        return 0
    if name not in COMMANDS:
        raise BadInput(f"unknown command '{name}'. {choices(name, COMMANDS)}")
    command = importlib.import_module(f"uni_agent.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=f"uni-agent {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    args, unknown = parser.parse_known_args(words[1:])
    if unknown:
        flag = unknown[0].partition("=")[0]  # its value may be a key
        if not flag.startswith("-"):
            raise BadInput(f"a value has no flag before it. See `uni-agent {name} --help`.")
        raise BadInput(f"unknown flag '{flag}'. {choices(flag, parser._option_string_actions)}")
    args.argv = words
    status: int = command.main(args)
    return status
