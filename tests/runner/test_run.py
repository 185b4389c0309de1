"""`uni-agent run`, as a user types it."""

import asyncio
import json
import subprocess
import sys
from collections import Counter

import pytest

import uni_agent
from tests.support.parts import ROOT, harbor_python
from tests.support.runs import SUBMIT, Workspace, command_row, processes_naming, replay, wait_for
from uni_agent.batch.events import Planned
from uni_agent.cli.progress import Progress
from uni_agent.results.record import Outcome
from uni_agent.scripted import Call, ScriptedModel, Turn
from uni_agent.usage import Usage

pytestmark = pytest.mark.slow

KEY = "sk-a-very-secret-key"


def test_a_run_with_each_outcome(tmp_path):
    rows = [
        command_row("good"),
        command_row("bad/../$(x)", verify="echo why not; false"),
        command_row("slow", verify="sleep 999", task={"eval_timeout": 0.3}),
        command_row("broken", setup="echo no such package; exit 3"),
    ]
    space = Workspace(tmp_path, rows, env={"API_KEY": KEY})
    with ScriptedModel(replay("env; touch done", SUBMIT)) as model:
        done = space.run(
            "--n", 2, model=model, command=[sys.executable, ROOT / "examples/inference/parallel_infer_api.py"]
        )
    result = done.result
    assert done.status == 1
    assert done.outcomes == [each for each in ("resolved", "wrong_answer", "timeout", "error") for _ in range(2)]
    assert result["counts"] == {"resolved": 2, "wrong_answer": 2, "timeout": 2, "error": 2}
    assert (result["complete"], result["resolve_rate"], result["resolve_rate_graded"]) == (True, 0.25, 1 / 3)
    assert result["scores"] == [1, 1, 0, 0, 0, 0] and result["scores_by_uid"]["good"] == [1, 1]
    assert result["pass_at_k"] == {"1": 0.25, "2": 0.25} and result["ci95"][0] < 0.25 < result["ci95"][1]
    assert result["rollouts"][6]["reward"] is None and "no such package" in result["rollouts"][6]["error"]
    assert result["manifest"]["resolved"]["command"]["agent"]["max_steps"] == 50
    assert "wrong answer" in done.out and "setup_failed" in done.out
    assert done.folder(2).parent == space.log_dir
    assert (done.folder(2) / "test_output.txt").read_text() == "why not\n"
    assert "touch done" in (done.folder(0) / "task.log").read_text()
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEY in text for text in [*written, done.out, done.err])
    assert not list(space.sandboxes.iterdir()) and not processes_naming(str(space.sandboxes))


@pytest.mark.parametrize(
    ("setting", "outcome"), [("agent.name=nop", "wrong_answer"), ("run_gold_patch=true", "resolved")]
)
def test_baselines_need_no_endpoint_and_no_files(tmp_path, setting, outcome):
    space = Workspace(tmp_path, config={"name": "command", "agent": {"name": "react", "max_steps": 3}})
    done = space.run("--set", setting, "--log-dir", "")
    assert (done.status, done.outcomes) == (0, [outcome]) and not space.log_dir.exists()


def test_logs_are_whole_while_the_rollout_runs(tmp_path):
    space = Workspace(tmp_path)
    with ScriptedModel(replay(r"printf 'first\033[2J'", Turn(delay=999))) as model:
        process = space.start("--run-id", "r", model=model)
        log = space.log_dir / "r@a.0/task.log"
        wait_for(lambda: log.exists() and "[result] first\\x1b[2J" in log.read_text())
        trajectory = log.with_name("trajectory.json")
        wait_for(lambda: "observation" in trajectory.read_text())
        assert json.loads(trajectory.read_text())["steps"][-1]["observation"]["results"][0]["content"].startswith(
            "first"
        )
        process.terminate()
        assert space.finish(process).status == 130


async def test_the_live_bar_loses_no_word_on_a_narrow_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for name, value in {"COLUMNS": "40", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    progress, drawn = Progress(600), asyncio.Event()
    progress.on_event(Planned(500, Counter({Outcome.RESOLVED: 250}), Usage()))
    progress.note = lambda: drawn.set() or "(the endpoint is down)"
    showing = asyncio.create_task(progress.show())
    await drawn.wait()
    showing.cancel()
    await asyncio.gather(showing, return_exceptions=True)
    shown = " ".join(capsys.readouterr().err.split())
    assert "━" * 20 in shown and "(the endpoint is down)" in shown
    assert "250/500: 250 resolved, 0 wrong answer, 0 timeout, 0 error" in shown


def test_the_agent_cannot_find_verify_or_solution(tmp_path):
    space = Workspace(tmp_path, [command_row("a", verify="false # MARKED", solution="true # MARKED", setup="true")])
    search = "grep -rsal 'MARK[E]D' /proc/[0-9]*/{cmdline,environ} /tmp /testbed /root /var /run; echo searched"
    with ScriptedModel(replay(search)) as model:
        done = space.run(model=model)
    assert done.trajectory()["steps"][1]["observation"]["results"][0]["content"] == "searched\n[exit status 0]"


async def test_the_python_function_also_works_inside_a_loop(tmp_path):
    space = Workspace(tmp_path, [command_row("a"), command_row("b"), command_row("a")])
    given = {"log_dir": space.log_dir, "set": ["agent.name=oracle"]}
    result = uni_agent.run(space.data, space.config, instance_ids=["a"], **given)
    assert result["scores_by_uid"] == {"a": [1], "a#2": [1]}
    with pytest.raises(uni_agent.BadInput, match="Did you mean 'limit'"):
        uni_agent.run(space.data, space.config, limt=1, **given)


def test_trajectories_are_valid_atif(tmp_path):
    space = Workspace(tmp_path, [command_row("a"), command_row("b", task={"agent": {"name": "oracle"}})])
    calls = [Call(name="shell", arguments="{broken"), Call(name="nothing")]
    with ScriptedModel(replay(Turn(reasoning="Hm.", shell="touch done", calls=calls), SUBMIT)) as model:
        done = space.run(model=model)
    check = "import sys; from harbor.models.trajectories import Trajectory as T; print(len(T.model_validate_json(sys.stdin.read()).steps))"  # noqa: E501
    for index, steps in enumerate(("3", "2")):
        text = (done.folder(index) / "trajectory.json").read_text()
        assert subprocess.check_output([harbor_python(), "-c", check], input=text, text=True).strip() == steps
