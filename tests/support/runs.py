"""Rows, configs and runs of the real command, for tests."""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support.parts import ROOT, UNI_AGENT, program
from uni_agent.batch.options import RunOptions
from uni_agent.scripted import Call, Turn
from uni_agent.service.options import flags_of

ENVIRONMENT = {name: flag.env for name, flag in flags_of(RunOptions).items() if flag.env}
SUBMIT = Turn(calls=[Call(name="submit")])


def command_row(instance_id, *, prompt=None, task=None, **metadata):
    """A `command` task that `touch done` resolves. Its prompt is `Task <instance_id>.`"""
    metadata = {"instance_id": instance_id, "verify": "test -e done", "solution": "touch done", **metadata}
    return {
        "prompt": [{"role": "user", "content": prompt or f"Task {instance_id}."}],
        "extra_info": {"tools_kwargs": {"task": {"name": "command", "metadata": metadata, **(task or {})}}},
    }


def replay(*turns):
    """A policy for ScriptedModel: these turns in order, where text is a shell command, and then a plain reply."""
    turns = [Turn(shell=turn) if isinstance(turn, str) else turn for turn in turns]
    return lambda request: turns[request.turn] if request.turn < len(turns) else Turn(content="Done.")


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def processes_naming(text):
    """The ids of the processes whose command line holds `text`."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if os.fsencode(text) in path.read_bytes():
                found.append(int(path.parent.name))
        except OSError:
            continue
    return found


@dataclass
class Finished:
    status: int
    out: str
    err: str
    result: dict | None
    log_dir: Path

    @property
    def outcomes(self):
        return [rollout["outcome"] for rollout in self.result["rollouts"]]

    def folder(self, index=0):
        return self.log_dir / self.result["rollouts"][index]["log_id"]

    def trajectory(self, index=0):
        return json.loads((self.folder(index) / "trajectory.json").read_text())


class Workspace:
    """A folder with rows.jsonl, config.yaml, logs/, sandboxes/ and result.json."""

    def __init__(self, folder, rows=None, config=None, env=None):
        program("bwrap")
        self.folder = Path(folder)
        self.data, self.config = self.folder / "rows.jsonl", self.folder / "config.yaml"
        self.log_dir, self.result = self.folder / "logs", self.folder / "result.json"
        self.sandboxes = self.folder / "sandboxes"
        inherited = {name: value for name, value in os.environ.items() if name not in ENVIRONMENT.values()}
        self.env = {**inherited, "UNI_AGENT_SANDBOX_DIR": str(self.sandboxes), **(env or {})}
        self.write(rows or [command_row("a")], config or {"name": "command"})

    def write(self, rows=None, config=None):
        if rows is not None:
            self.data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if config is not None:
            self.config.write_text(yaml.safe_dump(config))

    def flags(self, model=None):
        """A later flag overrides one of these."""
        flags = ["--data-path", self.data, "--task-config", self.config]
        flags += ["--log-dir", self.log_dir, "--result-path", self.result]
        return [*map(str, flags), *(["--base-url", model.base_url, "--model", "scripted"] if model else [])]

    def start(self, *flags, model=None, command=(*UNI_AGENT, "run")):
        self.result.unlink(missing_ok=True)
        words = [*map(str, command), *self.flags(model), *map(str, flags)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(words, env=self.env, cwd=ROOT, text=True, **pipes)

    def finish(self, process, timeout=500):
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as late:
            said = b"".join(filter(None, (late.stdout, late.stderr))).decode(errors="replace")
            raise AssertionError(f"The command did not end in {timeout} s. It said:\n{said[-4000:]}") from None
        finally:
            process.kill()
        print(out, err)
        assert "Traceback" not in err
        result = json.loads(self.result.read_text()) if self.result.exists() else None
        return Finished(process.returncode, out, err, result, self.log_dir)

    def run(self, *flags, **kwargs):
        return self.finish(self.start(*flags, **kwargs))
