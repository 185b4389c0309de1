"""Open a row's sandbox as its agent would find it, for a shell or for one command. Its exit status is returned."""

from __future__ import annotations

import argparse
import asyncio
import os
import shlex
import signal
import sys

from uni_agent import files
from uni_agent.batch.job import Job
from uni_agent.batch.options import RunOptions
from uni_agent.cli import flags, text
from uni_agent.cli.terminal import interact
from uni_agent.config import RolloutConfig, RunEndpoint
from uni_agent.errors import BadInput, Fault, Wrecked
from uni_agent.sandbox import Sandbox, load_provider
from uni_agent.service.mode import Endpoints
from uni_agent.service.options import parse_options

MAX_PATCH = 256 << 20
SANDBOX_FAILED = 125  # as `docker run` and `env` have it, so that it is not taken for the command's own status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(parser, RunOptions, only=("data_path", "task_config", "set", "instance_ids"))
    parser.add_argument("--patch", metavar="FILE", help="a patch to apply first, such as a rollout's patch.diff")
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help="run this in place of a shell")


def main(args: argparse.Namespace) -> int:
    given = flags.given(args)
    words, patch = given.pop("command"), _read_patch(given.pop("patch"))
    options = parse_options(RunOptions, given | {"log_dir": ""})
    job = Job(options, Endpoints(RunEndpoint(by_session=True)))
    with job.plan(job.service(os.urandom(8).hex())) as plan:
        if len({row.instance_id for row in plan.rows}) != 1:
            raise BadInput("--instance-ids must name exactly one row.")
        config = next(iter(plan.first.values()))
    try:
        return asyncio.run(_open(config, patch, words[0] if len(words) == 1 else shlex.join(words)))
    except (Fault, Wrecked) as problem:
        text.show([f"error: {problem}"], sys.stderr)
        return SANDBOX_FAILED
    except asyncio.CancelledError:
        return 130


def _read_patch(path: str | None) -> bytes:
    if path is None:
        return b""
    with files.open_input(path) as file:
        if len(patch := file.read(MAX_PATCH + 1)) > MAX_PATCH:
            raise BadInput(f"--patch {path} is larger than the limit of {MAX_PATCH >> 20} MiB.")
    return patch


async def _open(config: RolloutConfig, patch: bytes, command: str) -> int:
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGHUP):  # they remove the sandbox, as Ctrl-C does
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await load_provider(config.sandbox.provider).preflight(config.sandbox)
    async with Sandbox(config.sandbox) as sandbox:
        await config.make_task().prepare(sandbox)
        if patch.strip() and not (applied := await sandbox.exec("git apply --whitespace=nowarn -", stdin=patch)).ok:
            raise BadInput(f"--patch does not apply to {config.instance_id}: {applied.tail()}")
        if not command and sys.stdin.isatty():
            return await interact(sandbox)
        script = command or sys.stdin.buffer.read().decode(errors="replace")
        async with sandbox.start_process(sandbox.agent_prelude() + script) as process:
            while output := await process.read():
                sys.stdout.buffer.write(output)
                sys.stdout.buffer.flush()
        return SANDBOX_FAILED if process.status is None else process.status
