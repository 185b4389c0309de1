"""What the tests of training share: TRL's environment, and rows for the tiny policy."""

import json
import os
import subprocess

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.reading.journals import ending
from tests.support.parts import ROOT, UNI_AGENT, reference_env
from tests.support.wheel import PROJECT
from uni_agent.batch.training import TrainingRun, training_mode
from uni_agent.errors import Fault, Kind
from uni_agent.results import layout
from uni_agent.results.record import Record
from uni_agent.results.training import row_name, step_name
from uni_agent.service.options import ServiceOptions
from uni_agent.tasks import Task

EXAMPLES = ROOT / "examples/training"


def trl_python():
    """A Python with our dependencies and the extra `trl`, at their locked versions. verl cannot share it."""
    declared = [*PROJECT["optional-dependencies"]["trl"], *PROJECT["dependencies"], "accelerate", "datasets"]
    lock = (ROOT / "requirements.lock").read_text().splitlines()
    names = dict.fromkeys(canonicalize_name(Requirement(each).name) for each in declared)
    return reference_env(*(line for name in names for line in lock if line.startswith(f"{name}==")))


def row(name, task=None, **metadata):
    """A row that the tiny policy can work on. `task` has further keys of its task, such as `agent`."""
    metadata = {"instance_id": name, "verify": "test -f good", **metadata}
    extra = {"tools_kwargs": {"task": {"name": "command", "metadata": metadata, **(task or {})}}}
    return {"data_source": "touch", "prompt": [{"role": "user", "content": "Make the file."}], "extra_info": extra}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))


def report(log_dir, *flags):
    command = [*UNI_AGENT, "report", "--log-dir", log_dir, "--json", *flags]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


class OverBudget(Task):
    """Meets a fault that halts a run."""

    async def prepare(self, sandbox):
        raise Fault(Kind.SANDBOX_BUDGET, "the account has reached its spend limit")

    async def grade(self, sandbox, patch):
        raise AssertionError


def training_run(log_dir, keep_steps=None):
    return TrainingRun(training_mode(ServiceOptions(log_dir=log_dir, run_id="r"), None), "tiny", 4, 4, keep_steps)


def group(log_dir, partition, step, letters):
    """One prompt's records, as `write_run` reads these letters. Each gets a folder with a task.log."""
    uid, records = os.urandom(4).hex(), []
    for index, letter in enumerate(letters):
        record = Record(uid, "task", index, layout.log_id(step_name(partition, step), row_name("task", uid), index))
        (log_dir / record.log_id).mkdir()
        (log_dir / record.log_id / layout.TASK_LOG).write_text(f"The log of rollout {index}.\n")
        records.append(record.to_json() | ending(letter) | {"trajectory_tokens": 100 + index})
    return records
