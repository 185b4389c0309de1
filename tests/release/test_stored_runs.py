"""Runs that the last release stored can be reported, viewed, compared, resumed and regraded by today's commands."""

import asyncio
import json
import re
import shutil
import urllib.request
from urllib.parse import quote, urljoin

import pytest

from tests.release import scenario
from tests.release.scenario import STORED, Shell, run_words
from tests.support.engine import ScriptedEngine
from tests.support.parts import ROOT, program
from tests.support.qwen import checkpoint
from uni_agent.scripted import ScriptedModel

pytestmark = pytest.mark.slow

RUNS = ["finished", "interrupted", "grading-failed", "gateway"]
RIGHT, WRONG = "resolved", "wrong_answer"


@pytest.fixture
def shell(tmp_path):
    program("bwrap")
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    scenario.build_image(tmp_path)
    return Shell(tmp_path, ROOT)


def assert_holds(new, old, where="the top"):
    """Today's value has all that the release's had. It may have more keys."""
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{key} is missing at {where}"
            assert_holds(new[key], old[key], key)
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for pair in zip(new, old, strict=True):
            assert_holds(*pair, where)
    elif where == "message":  # of an error, which that release cut short
        assert new.startswith(old)
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), where


def assert_unchanged(shell, pattern):
    files = [path for path in (STORED / "logs").glob(pattern) if path.is_file()]
    assert files
    for path in files:
        assert (shell.folder / path.relative_to(STORED)).read_bytes() == path.read_bytes(), path.name


def outcomes(result):
    return [rollout["outcome"] for rollout in result["rollouts"]]


def resume(shell, run_id, *flags):
    """The result, and the tasks for which the model was asked."""
    asked = set()

    def policy(request):
        asked.add(scenario.task_of(request.prompt))
        return scenario.policy(request)

    with ScriptedModel(policy) as model:
        shell.uni_agent(*run_words(run_id, "new.json"), "--base-url", model.base_url, "--model", "scripted", *flags)
    return shell.read("new.json"), asked


@pytest.mark.parametrize("run_id", RUNS)
def test_the_report_has_the_figures_that_it_had(shell, run_id):
    report = json.loads(shell.uni_agent("report", "--run-id", run_id, "--json"))
    assert_holds(report, shell.read(f"reports/{run_id}.json"))
    assert f"{report['resolve_rate']:.1%}" in shell.uni_agent("report", "--run-id", run_id)
    assert_unchanged(shell, "**/*")


def test_runs_are_listed_and_their_predictions_written(shell):
    listing = shell.uni_agent("report")
    assert all(run_id in listing for run_id in RUNS)
    shell.uni_agent("report", "--run-id", "finished", "--predictions", "new.jsonl")
    assert (shell.folder / "new.jsonl").read_text() == (STORED / "reports/predictions.jsonl").read_text()


@pytest.mark.parametrize(
    "sides", [["results/finished.json", "results/interrupted.json"], ["finished", "interrupted", "--log-dir", "logs"]]
)
def test_results_and_journals_are_compared(shell, sides):
    assert_holds(json.loads(shell.uni_agent("compare", *sides, "--json")), shell.read("reports/compare.json"))


def test_the_viewer_serves_every_rollout_and_file(shell):
    with shell.start("-m", "uni_agent", "view", "--port", 0) as viewer:
        try:
            link = re.search(r"http://\S+", viewer.stdout.readline())[0]

            def get(path):
                with urllib.request.urlopen(urljoin(link, quote(path))) as answer:
                    return answer.read()

            assert sorted(run["run_id"] for run in json.loads(get("api/runs"))["runs"]) == sorted(RUNS)
            for run_id in RUNS:
                rollouts = shell.read(f"results/{run_id}.json")["rollouts"]
                assert len(json.loads(get(f"api/run/{run_id}"))["rows"]) == len(rollouts)
                for rollout in rollouts:
                    page = json.loads(get(f"api/rollout/{run_id}/{rollout['log_id']}"))
                    assert_holds(page["record"], rollout)
                    for path in (STORED / "logs" / rollout["log_id"]).glob("*"):
                        assert path.name in page["files"]
                        assert get(f"files/{rollout['log_id']}/{path.name}") == path.read_bytes()
        finally:
            viewer.terminate()


def test_a_finished_run_resumes_to_the_same_result_and_can_grow(shell):
    old = shell.read("results/finished.json")
    new, asked = resume(shell, "finished", "--n", 2)
    assert not asked
    assert_holds(new, {key: value for key, value in old.items() if key not in ("manifest", "format_version")})
    assert outcomes(resume(shell, "finished", "--n", 3)[0]) == [RIGHT] * 3 + [WRONG] * 3 + [RIGHT] * 3
    assert_unchanged(shell, "finished@*/*")


def test_an_interrupted_run_does_only_what_was_left(shell):
    old = shell.read("results/interrupted.json")
    assert outcomes(old) == [RIGHT, "pending", "pending"]
    new, asked = resume(shell, "interrupted")
    assert (outcomes(new), asked) == ([RIGHT, WRONG, RIGHT], {"wrong", "steering"})
    assert_holds(new["rollouts"][0], old["rollouts"][0])
    assert_holds(json.loads(shell.uni_agent("report", "--run-id", "interrupted", "--json"))["counts"], new["counts"])


def test_a_failed_grading_resumes_from_the_saved_patch(shell):
    (old,) = shell.read("results/grading-failed.json")["rollouts"]
    assert old["error_kind"] == "grading_failed"
    new, asked = resume(shell, "grading-failed", "--limit", 1)
    assert (outcomes(new), asked, new["rollouts"][0]["steps"]) == ([RIGHT], set(), old["steps"])
    assert_unchanged(shell, "grading-failed@*/patch.diff")


async def test_a_gateway_run_resumes_and_keeps_its_tokens(shell):
    (shell.folder / "checkpoint").symlink_to(checkpoint())
    async with ScriptedEngine(scenario.engine_script) as engine:
        flags = ["--limit", 2, "--model-path", "checkpoint", "--engine-url", engine.url]
        await asyncio.to_thread(shell.uni_agent, *run_words("gateway", "new.json"), *flags)
    result = shell.read("new.json")
    assert (outcomes(result), len(engine.records)) == ([RIGHT, WRONG], 2)
    old, new = (shell.read(f"logs/{each['log_id']}/tokens.json")["trajectories"][0] for each in result["rollouts"])
    assert old.keys() <= new.keys()
    assert_unchanged(shell, "gateway@*/token*.json")


@pytest.mark.parametrize(
    ("run_id", "expected"),
    [
        ("finished", [RIGHT, RIGHT, WRONG, WRONG, RIGHT, RIGHT]),
        ("interrupted", [RIGHT, "error", "error"]),
        ("grading-failed", [RIGHT]),
        ("gateway", [RIGHT]),
    ],
)
def test_saved_patches_are_regraded_with_the_stored_config(shell, run_id, expected):
    (shell.folder / "config.yaml").unlink()
    flags = ["--data-path", "swe_bench_verified.parquet", "--set", "grading=official", "--result-path", "new.json"]
    shell.uni_agent("regrade", "--run-id", run_id, *flags, status=int("error" in expected))
    result = shell.read("new.json")
    assert outcomes(result) == expected
    assert not any("steering_files_left_out" in rollout["flags"] for rollout in result["rollouts"])
    old, new = STORED / f"logs/{run_id}@right.0", shell.folder / "logs" / result["rollouts"][0]["log_id"]
    for name in ["patch.diff", "trajectory.json", *(["tokens.json"] if run_id == "gateway" else [])]:
        assert (new / name).read_bytes() == (old / name).read_bytes()
    assert_unchanged(shell, "**/*")
