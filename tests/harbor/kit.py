"""Task folders, their rows, and one attempt at a row with a list of shell commands for an agent."""

import pickle

import pyarrow.parquet

from tests.support.parts import ROOT
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile
from uni_agent.sandbox import Sandbox
from uni_agent.sandbox.shell import Shell
from uni_agent.tasks.harbor.folder import convert
from uni_agent.tasks.harbor.preprocess import FILE_NAME, main

SAMPLES = ROOT / "examples/harbor/tasks"
CONFIG = ROOT / "examples/harbor/task_config.yaml"
TXT, JSON = "/logs/verifier/reward.txt", "/logs/verifier/reward.json"
OFFLINE = "[environment]\nnetwork_mode = 'no-network'\n"


def passes_if(condition):
    return f"#!/bin/bash\nif {condition}; then echo 1; else echo 0; fi >{TXT}\n"


def write_task(folder, toml=OFFLINE, test=None, files=None):
    """A task that `touch done` resolves. A file whose content is None is left out."""
    contents = {"task.toml": toml, "instruction.md": "Do it.\n", "tests/test.sh": test or passes_if("[ -e done ]")}
    for name, content in {**contents, "solution/solve.sh": "touch done\n", **(files or {})}.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def preprocess(tasks, out, *flags):
    """The exit status, and the rows if a file was written."""
    status = main(["--tasks-dir", str(tasks), "--local-save-dir", str(out), *flags])
    return status, pyarrow.parquet.read_table(out / FILE_NAME).to_pylist() if (out / FILE_NAME).exists() else None


def row_of(folder):
    return convert(folder, "harbor/test")[0]


def task_of(row):
    return row["extra_info"]["tools_kwargs"]["task"]


def resolve(row, provider="local", **entry):
    entry = {"name": "harbor", "agent": {"name": "nop"}, "sandbox": {"provider": provider}, **entry}
    return Resolver(TaskConfigFile.of(entry, "config.yaml"), RunEndpoint()).resolve(row, "row 1")


async def attempt(folder, *commands, provider="local", oracle=False):
    """The grade, and what the commands printed."""
    config = pickle.loads(pickle.dumps(resolve(row_of(folder), provider)))  # as a Ray worker gets it
    task, said = config.make_task(), []
    async with Sandbox(config.sandbox) as sandbox:
        await task.prepare(sandbox)
        shell = Shell(sandbox)
        for command in commands:
            said.append((await shell.run(command, timeout=120, limit=1 << 16)).output.decode().strip())
        await shell.close()
        if oracle:
            await task.solve(sandbox)
        return await task.grade(sandbox, None), said
