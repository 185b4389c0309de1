"""The samples through the real commands, and against Harbor's own models."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.harbor.kit import CONFIG, OFFLINE, SAMPLES, preprocess, row_of, task_of, write_task
from tests.support.clis import cli_env
from tests.support.parts import ROOT, harbor_python
from tests.support.runs import Workspace, replay
from uni_agent.agents.base import BUILTIN
from uni_agent.scripted import ScriptedModel

pytestmark = pytest.mark.slow
LOCAL = ("--task-config", CONFIG, "--set", "sandbox.provider=local")


def in_harbor(code, paths):
    return json.loads(subprocess.check_output([harbor_python(), "-W", "ignore", "-c", code, *paths]))


def test_oracle_resolves_all_and_nop_none_with_the_folders_gone(tmp_path):
    tasks = shutil.copytree(SAMPLES, tmp_path / "tasks")
    command = [sys.executable, "-m", "uni_agent.tasks.harbor.preprocess", "--tasks-dir", tasks]
    subprocess.run([*command, "--local-save-dir", tmp_path], check=True, cwd=ROOT)
    shutil.rmtree(tasks)
    for agent, outcome in (("oracle", "resolved"), ("nop", "wrong_answer")):
        flags = ["--data-path", tmp_path / "harbor.parquet", "--set", f"agent.name={agent}"]
        done = Workspace(tmp_path).run(*LOCAL, *flags)
        assert (done.status, done.outcomes) == (0, [outcome] * 3)
        assert done.err.count("cannot build a Dockerfile") == 1


def test_react_keeps_a_service_running_and_a_partial_reward(tmp_path):
    write_task(tmp_path / "slow", OFFLINE + "[agent]\ntimeout_sec = 0.3", files={"instruction.md": "Wait."})
    write_task(tmp_path / "silent", test="true", files={"instruction.md": "Anything."})
    rows = [row_of(SAMPLES / "health-server"), row_of(SAMPLES / "ledger-totals")]
    rows += [row_of(tmp_path / "slow"), row_of(tmp_path / "silent")]
    command = f"""case $PWD in /testbed) sleep 1;; /app) echo 6 >count.txt; echo rent >top.txt;; esac
    [ -z "$HEALTH_PORT" ] || {{ {(SAMPLES / "health-server/solution/solve.sh").read_text()} }}"""
    with ScriptedModel(replay(command)) as model:
        done = Workspace(tmp_path, rows).run(*LOCAL, model=model)
    assert (done.status, done.outcomes) == (1, ["resolved", "wrong_answer", "timeout", "error"])
    assert [rollout["reward"] for rollout in done.result["rollouts"]] == [1, 0.75, 0, None]
    assert sorted(done.result["scores"]) == [0, 0.75, 1]
    assert json.loads((done.folder(1) / "record.json").read_text())["reward"] == 0.75
    rewards = json.loads((done.folder(1) / "grade.json").read_text())["rewards"]
    assert rewards == {"reward": 0.75, "count": 1, "total": 0, "top": 1}


def test_every_agent_works_on_a_sample_and_writes_valid_atif(tmp_path):
    rows = [row_of(SAMPLES / "top-words") for _ in BUILTIN]
    for row, name in zip(rows, BUILTIN, strict=True):
        task_of(row)["agent"]["name"] = name
    solve = (SAMPLES / "top-words/solution/solve.sh").read_text()
    space = Workspace(tmp_path, rows, {"name": "harbor"}, cli_env("claude_code", "codex", "mini_swe_agent"))
    with ScriptedModel(replay(solve, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")) as model:
        done = space.run(model=model)
    assert done.outcomes == ["wrong_answer" if name == "nop" else "resolved" for name in BUILTIN]
    code = """import json, sys; from harbor.models.trajectories import Trajectory
print(json.dumps([Trajectory.model_validate_json(open(path).read()).agent.name for path in sys.argv[1:]]))"""
    assert in_harbor(code, [done.folder(index) / "trajectory.json" for index in range(len(rows))]) == list(BUILTIN)


READ = """import json, sys; from harbor.models.task.task import Task
def read(task):
    config, place = task.config, task.config.environment
    return [task.instruction, config.agent.timeout_sec, config.verifier.timeout_sec, place.docker_image, place.cpus,
            place.memory_mb, place.storage_mb, place.network_mode.value == "public"]
print(json.dumps([Task.is_valid_dir(path) and read(Task(path)) for path in sys.argv[1:]]))"""
TOMLS = [
    "",
    "version = '1.0'\nenvironment = {memory = ' 1.5g', cpus = 0.5, allow_internet = false, docker_image = 'a/b:1'}",
    "environment = {allow_internet = false, network_mode = 'public', memory = '2048K', memory_mb = 2}",
    "environment.storage = '10G'",
    "environment.storage_mb = 512",
    "agent.timeout_sec = '30'\nverifier.timeout_sec = 5\nunknown = 1",
]


def test_harbor_takes_the_samples_and_reads_tasks_as_we_do(tmp_path):
    tasks = shutil.copytree(SAMPLES, tmp_path / "tasks")
    files = {"environment/Dockerfile": "FROM a", "instruction.md": " # a CANARY \r\n\n  Go.\r\n# canary\n"}
    for number, toml in enumerate(TOMLS):
        write_task(tasks / str(number), toml, files=files)
    for row, theirs in zip(preprocess(tasks, tmp_path)[1], in_harbor(READ, sorted(tasks.iterdir())), strict=True):
        task = task_of(row)
        sandbox, resources = task["sandbox"], task["sandbox"]["sandbox_kwargs"] or {}
        times = [(task["agent"] or {}).get("run_timeout"), task["eval_timeout"]]
        sizes = [resources.get(key) and resources[key] * 1024 for key in ("memory_gb", "disk_gb")]
        ours = [row["prompt"][0]["content"], *times, sandbox["image"], resources.get("cpu"), *sizes, sandbox["network"]]
        assert ours == theirs
