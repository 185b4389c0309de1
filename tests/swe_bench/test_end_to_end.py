"""The preprocess command, then `uni-agent run`, as a user types them."""

import json
import os
import shlex

import pytest

from tests.support.parts import UNI_AGENT
from tests.support.runs import SUBMIT, Workspace, replay
from tests.swe_bench.kit import FIX, preprocess, small_row
from uni_agent.scripted import ScriptedModel, Turn
from uni_agent.tasks.swe_bench.preprocess import FILE_NAME

pytestmark = pytest.mark.slow


def prepared(folder, source, agent):
    """A workspace whose rows come from the preprocess command, and whose config has no prompt_template."""
    done = preprocess("--local-save-dir", folder, "--dataset", source)
    assert done.returncode == 0, done.stderr
    workspace = Workspace(folder, config=[{"name": "swe_bench", "agent": {"name": agent}}])
    workspace.data = folder / FILE_NAME
    return workspace


def test_react_with_a_model_that_makes_the_gold_change_resolves_all_16(real, tmp_path):
    rows = [json.loads(line) for line in real.read_text().splitlines()]

    def policy(request):
        (row,) = (row for row in rows if row["problem_statement"] in request.prompt)
        in_environment = "[ $(type -P python) = /opt/miniconda3/envs/testbed/bin/python ]"
        return replay(f"{in_environment} && printf %s {shlex.quote(row['patch'])} | git apply", SUBMIT)(request)

    with ScriptedModel(policy) as model:
        run = prepared(tmp_path, real, "react").run("--concurrency", 4, model=model)
    assert (run.status, run.outcomes) == (0, ["resolved"] * 16)
    assert not any(rollout["flags"] for rollout in run.result["rollouts"])
    assert (run.folder() / "patch.diff").read_text().startswith("diff --git a/sympy/")
    assert "Start Test Output" in (run.folder() / "test_output.txt").read_text()


@pytest.mark.parametrize(("agent", "outcome"), [("oracle", "resolved"), ("nop", "wrong_answer")])
def test_oracle_resolves_every_instance_and_nop_none(real, tmp_path, agent, outcome):
    everything = os.environ.get("UNI_AGENT_ALL_INSTANCES")
    lines = [
        line for line in real.read_text().splitlines() if everything or json.loads(line)["repo"] == "django/django"
    ]
    (tmp_path / "source.jsonl").write_text("\n".join(lines))
    run = prepared(tmp_path, tmp_path / "source.jsonl", agent).run("--concurrency", 4)
    assert (run.status, run.outcomes) == (0, [outcome] * (16 if everything else 6))


def test_a_correct_edit_is_saved_when_the_model_then_fails(small, tmp_path):
    (tmp_path / "source.jsonl").write_text(json.dumps(small_row()))
    with ScriptedModel(replay(FIX, Turn(status=401))) as model:
        run = prepared(tmp_path, tmp_path / "source.jsonl", "react").run(model=model)
    assert run.outcomes == ["error"]
    assert "+answer=42" in (run.folder() / "patch.diff").read_text()


def test_regrade_tests_the_saved_patch_under_another_rule(small, tmp_path):
    (tmp_path / "source.jsonl").write_text(json.dumps(small_row()))
    space = prepared(tmp_path, tmp_path / "source.jsonl", "react")
    with ScriptedModel(replay(f"{FIX}\necho pass >conftest.py")) as model:
        strict = space.run("--run-id", "old", model=model)
    official = space.run("--run-id", "old", "--set", "grading=official", command=[*UNI_AGENT, "regrade"])
    assert [(run.outcomes, run.result["rollouts"][0]["flags"]) for run in (strict, official)] == [
        (["resolved"], ["steering_files_left_out"]),
        (["resolved"], []),
    ]
    assert (official.folder() / "patch.diff").read_bytes() == (strict.folder() / "patch.diff").read_bytes()
