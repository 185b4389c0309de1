"""Run ReAct in real sandboxes on a few bundled bugs. It uses the model at BASE_URL, or else a scripted one."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from uni_agent.batch.job import Job
from uni_agent.batch.options import RunOptions
from uni_agent.cli import flags
from uni_agent.errors import BadInput

CONTAINER = ["sandbox.provider=docker", "sandbox.image=python:3.12"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flags(
        parser, RunOptions, only=("base_url", "model", "api_key", "log_dir", "result_path", "run_id", "set")
    )


def main(args: argparse.Namespace) -> int:
    from uni_agent import demo
    from uni_agent.cli.drive import drive
    from uni_agent.scripted import ScriptedModel

    given = flags.given(args)
    given["set"] = [*_sandbox_settings(), *(args.set or ())]
    with contextlib.ExitStack() as stack:
        rows = Path(stack.enter_context(tempfile.TemporaryDirectory()), "demo.jsonl")
        demo.write_rows(rows)
        if not (args.base_url or os.environ.get("BASE_URL")):
            print(
                "BASE_URL is not set, so the model is scripted: it replays fixed replies, two right and one wrong.\n"
                "The sandboxes, tools and tests are real. The score says nothing about any model.\n",
                flush=True,
            )
            model = stack.enter_context(ScriptedModel(demo.script()))
            given |= {"base_url": model.base_url, "model": "scripted", "api_key": ""}
        job = Job.of({**given, "data_path": rows, "task_config": demo.CONFIG, "workers": 0})
        status = drive(job, args.argv, list_rollouts=True)
    if log_dir := job.options.log_folder:
        program = "uni-agent" if shutil.which("uni-agent") else str(Path(sys.executable).with_name("uni-agent"))
        view = [program, "view", "--log-dir", str(log_dir), "--run-id", job.options.run_id]
        print(f"\nOpen this run in your browser:\n  {shlex.join(view)}")
    return status


def _sandbox_settings() -> list[str]:
    """Bubblewrap where it runs, and a container elsewhere, as on macOS."""
    try:
        asyncio.run(_try_local())
    except BadInput as problem:
        if not shutil.which("docker"):
            raise
        print(f"Using Docker, because {problem}\n", flush=True)
        return CONTAINER
    return []


async def _try_local() -> None:
    from uni_agent.sandbox import Sandbox, SandboxSpec, load_provider

    await load_provider("local").preflight(SandboxSpec())
    async with Sandbox(SandboxSpec()) as sandbox:
        if not (await sandbox.exec("command -v python3")).ok:
            raise BadInput("the demo's bugs need a python3 under /usr. Install one: `apt-get install python3`.")
