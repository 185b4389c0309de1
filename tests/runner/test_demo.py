import json
import subprocess

import uni_agent
from tests.support.parts import UNI_AGENT
from tests.support.runs import Workspace
from uni_agent import demo
from uni_agent.scripted import ScriptedModel, Turn


def run_demo(command, tmp_path, **env):
    flags = ["demo", "--log-dir", tmp_path / "logs", "--result-path", tmp_path / "r.json"]
    out = subprocess.check_output([*command, *flags], cwd=tmp_path, env=Workspace(tmp_path, env=env).env, text=True)
    return out, [each["outcome"] for each in json.loads((tmp_path / "r.json").read_text())["rollouts"]]


def test_the_scripted_demo_shows_a_pass_and_a_fail(tmp_path):
    out, outcomes = run_demo(UNI_AGENT, tmp_path)
    assert outcomes == ["resolved", "resolved", "wrong_answer"]
    assert "the model is scripted" in out and "view --log-dir" in out.splitlines()[-1]


def test_the_demo_uses_the_model_at_base_url(tmp_path):
    with ScriptedModel(lambda request: Turn(content="No idea.")) as model:
        out, outcomes = run_demo(UNI_AGENT, tmp_path, BASE_URL=model.base_url)
    assert outcomes == ["wrong_answer"] * 3 and "scripted" not in out.partition("Open this run")[0]


def test_every_bug_can_be_resolved(tmp_path):
    demo.write_rows(tmp_path / "rows.jsonl")
    assert (
        uni_agent.run(tmp_path / "rows.jsonl", demo.CONFIG, set=["agent.name=oracle"], log_dir="")["resolve_rate"] == 1
    )


def test_the_scripted_model_command(tmp_path):
    demo.write_rows(tmp_path / "rows.jsonl")
    command = [*UNI_AGENT, "scripted-model", "--script", demo.HERE / "script.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert uni_agent.run(tmp_path / "rows.jsonl", demo.CONFIG, base_url=url, log_dir="")["scores"] == [1, 1, 0]
        finally:
            server.terminate()
