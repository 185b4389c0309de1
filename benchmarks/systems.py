"""The three systems, each run as a command against the same scripted model."""

import contextlib
import json
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.model import LeanModel
from tests.support.parts import reference_env
from tests.support.runs import command_row

OTHERS = Path(__file__).parent / "others"


@dataclass
class Measured:
    started: float
    seconds: float
    megabytes: float  # the largest resident size of the command's main process
    model: LeanModel


class System:
    may_repeat = False

    def model(self, turns, **settings):
        return LeanModel(turns, self.tool, self.ending, **settings)

    def run(self, folder, rollouts, turns, on_request=lambda count: None, **settings):
        with self.model(turns, **settings) as model:
            model.on_turn = lambda _: on_request(len(model.asked_at))
            measured = timed(self.command(Path(folder), rollouts, model.base_url), model)
        extra = len(model.asked_at) - rollouts * turns
        assert extra == 0 or (extra > 0 and self.may_repeat), f"{self.name} made {len(model.asked_at)} requests"
        if extra:
            print(f"  {self.name} sent {extra} requests again", flush=True)
        return measured


class UniAgent(System):
    name, tool, ending = "Uni-Agent", "shell", ("submit", {})

    def run(self, folder, rollouts, turns, **settings):
        """A sandbox that fails to start costs no request, so only the result shows it."""
        measured = super().run(folder, rollouts, turns, **settings)
        records = json.loads(Path(folder, "result.json").read_bytes())["rollouts"]
        endings = Counter((record["outcome"], record["attempts"]) for record in records)
        assert endings == {("resolved", 1): rollouts}, f"rollouts by outcome and attempts: {endings}"
        return measured

    def command(self, folder, rollouts, base_url):
        import pyarrow.parquet

        rows = [command_row(f"t{number}", verify="true") for number in range(rollouts)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
        return self.command_for_rows(folder, base_url, "--concurrency", rollouts)

    def command_for_rows(self, folder, base_url, *flags):
        (folder / "config.yaml").write_text(json.dumps({"name": "command", "agent": {"max_steps": 100_000}}))
        files = ["--data-path", folder / "rows.parquet", "--task-config", folder / "config.yaml"]
        files += ["--log-dir", folder / "logs", "--result-path", folder / "result.json"]
        return [sys.executable, "-m", "uni_agent", "run", *files, "--base-url", base_url, "--model", "scripted", *flags]


@dataclass
class Other(System):
    name: str
    requirements: tuple
    script: str
    ending: tuple
    tool, may_repeat = "bash", True

    def python(self):
        return reference_env(*self.requirements)

    def command(self, folder, rollouts, base_url):
        return [self.python(), OTHERS / self.script, base_url, rollouts, folder]


MINI = Other(
    "mini-swe-agent",
    ("mini-swe-agent==2.4.6",),
    "mini.py",
    ("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}),
)
INSPECT = Other("Inspect AI", ("inspect-ai==0.3.298", "openai"), "inspect_react.py", ("submit", {"answer": "hi"}))


def timed(command, model=None, on_start=lambda process: None, statuses=(0,)):
    started = time.perf_counter()
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        on_start(process)
        peak = PeakMemory(process.pid)
        said = process.stdout.read()
    seconds = time.perf_counter() - started
    assert process.returncode in statuses, f"{words} exited with {process.returncode}:\n{said[-3000:]}"
    return Measured(started, seconds, peak.megabytes(), model)


class PeakMemory(threading.Thread):
    """Follows the kernel's high-water mark. That of `wait4` would include ours, from before the exec."""

    def __init__(self, pid):
        super().__init__()
        self.status, self.kilobytes = Path(f"/proc/{pid}/status"), 0
        self.start()

    def run(self):
        with contextlib.suppress(OSError):
            while mark := re.search(r"VmHWM:\s*(\d+)", self.status.read_text()):
                self.kilobytes = int(mark[1])
                time.sleep(0.02)

    def megabytes(self):
        self.join()
        return self.kilobytes * 1024 / 1e6
