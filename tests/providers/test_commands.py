"""`run` on containers, `images pull`, `clean` and `doctor`, as typed."""

import asyncio
import json
import os
import shutil
import subprocess

import pytest

from tests.providers.registry import mirror, registry
from tests.support.engine import ScriptedEngine
from tests.support.parts import UNI_AGENT, program
from tests.support.podman import DEBIAN, django_instance
from tests.support.qwen import call_text, checkpoint
from tests.support.runs import Workspace, command_row, replay, wait_for
from uni_agent.scripted import ScriptedModel, Turn
from uni_agent.tasks.swe_bench.preprocess import convert

pytestmark = pytest.mark.slow
ON_DOCKER = {"name": "command", "agent": {"name": "oracle"}, "sandbox": {"provider": "docker", "image": DEBIAN}}
DOCTOR = (*UNI_AGENT, "doctor")


def uni_agent(*words):
    done = subprocess.run([*UNI_AGENT, *map(str, words)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def django_workspace(folder, **sandbox):
    config = {"name": "swe_bench", "agent": {"name": "oracle"}, "sandbox": {"grading_network": False, **sandbox}}
    return Workspace(folder, [convert(django_instance(), "test")], config)


def test_django_resolves_in_a_container(docker_with_django, tmp_path):
    assert django_workspace(tmp_path, provider="docker").run().outcomes == ["resolved"]
    assert not docker_with_django.containers()


def test_an_image_is_pulled_once_from_a_mirror_and_a_missing_one_fails_alone(docker, tmp_path):
    rows = [command_row(name, task={"sandbox": {"image": f"team/{name}"}}) for name in ("debian", "absent")]
    # The engine has a loopback of its own, on which every port is free.
    with registry(mirror(), docker.enter_network, port=5000) as host:
        sandbox = {"provider": "docker", "image_map": {"team/*": f"{host}/mirror/*"}}
        done = Workspace(tmp_path, rows, {**ON_DOCKER, "sandbox": sandbox}).run("--n", 2)
    assert (done.status, done.outcomes) == (1, ["resolved", "resolved", "error", "error"])
    assert "/mirror/absent' is missing" in done.result["rollouts"][2]["error"]
    assert done.err.count("/mirror/debian: done in") == 1


async def test_the_same_rows_run_on_each_cloud(vefaas, tmp_path):
    space = Workspace(tmp_path, config=ON_DOCKER)
    for provider in ("tests.providers.fake_modal:OnTheFake", "vefaas"):
        done = await asyncio.to_thread(space.run, "--set", f"sandbox.provider={provider}")
        assert done.outcomes == ["resolved"]


def test_django_resolves_in_an_image_pulled_with_no_daemon(tmp_path):
    program("umoci")
    with registry(mirror()) as host:
        space = django_workspace(tmp_path, image_map={"swebench/*": f"{host}/mirror/*"})
        pull = ["images", "pull", "--data-path", space.data, "--task-config", space.config]
        first = uni_agent(*pull, "--no-tls-verify")
        assert (first.returncode, first.stdout.partition(":")[0]) == (0, "1 pulled, 0 already there, 0 failed"), first
        absent = uni_agent("images", "pull", f"{host}/absent", "--no-tls-verify")
        assert absent.returncode == 1
        assert "Check its name" in absent.stderr
        assert "add --no-tls-verify" in uni_agent("images", "pull", f"{host}/absent").stderr
    assert uni_agent(*pull).stdout.startswith("0 pulled, 1 already there")
    (image,) = (tmp_path / "images").iterdir()
    assert json.loads((image / "image.json").read_text())["workdir"] == "/testbed"
    assert not os.stat(image / "rootfs/usr/bin/su").st_mode & 0o6000
    assert space.run().outcomes == ["resolved"]
    shutil.rmtree(image)


def test_pull_needs_no_config(tmp_path):
    space = Workspace(tmp_path, [command_row("a", task={"sandbox": {"image": "team/there"}}), command_row("b")])
    (tmp_path / "images/team_there/rootfs").mkdir(parents=True)
    assert uni_agent("images", "pull", "--data-path", space.data).stdout.startswith("0 pulled, 1 already there")
    chosen = uni_agent("images", "pull", "--data-path", space.data, "--instance-ids", "a,b")
    assert chosen.stdout.startswith("0 pulled, 1 already there")
    refused = uni_agent("images", "pull", "not an image")
    assert (refused.returncode, "not an image reference" in refused.stderr) == (2, True)


def test_clean_and_resume_remove_what_killed_runs_left_and_nothing_else(docker, tmp_path):
    space = Workspace(tmp_path, [command_row("a", solution="sleep ${NAP:-0}; touch done")], ON_DOCKER)
    space.write(
        config={**ON_DOCKER, "sandbox": {**ON_DOCKER["sandbox"], "sandbox_kwargs": {"run_args": ["-e", "NAP"]}}}
    )
    space.env["NAP"] = "999"
    stranger = docker.run("run", "-d", "--network=none", "--stop-signal=KILL", DEBIAN, "sleep", "999")
    runs = {name: space.start("--run-id", name) for name in ("named", "resumed", "swept", "live")}

    def left():
        running = docker.run("ps", "--filter", "label=uni-agent.run", "--format", '{{.Label "uni-agent.run"}}')
        return sorted(label.partition("-")[0] for label in running.split())

    try:
        wait_for(lambda: len(left()) == 4)
        for name in ("named", "resumed", "swept"):
            runs[name].kill()
            runs[name].communicate()
        refused = uni_agent("clean", "--log-dir", space.log_dir, "--run-id", "live")
        assert (refused.returncode, "is in use" in refused.stderr) == (2, True)
        assert (
            "docker: removed 1 sandbox\n" in uni_agent("clean", "--log-dir", space.log_dir, "--run-id", "named").stdout
        )
        del space.env["NAP"]
        assert space.run("--run-id", "resumed").outcomes == ["resolved"]
        assert left() == ["live", "swept"]
        assert uni_agent("clean").stdout == "local: removed 0 sandboxes\ndocker: removed 1 sandbox\n"
        assert uni_agent("clean", "--log-dir", space.log_dir, "--task-config", space.config).returncode == 0
        assert left() == ["live"]
        runs["live"].terminate()
        assert space.finish(runs["live"]).status == 130
        assert docker.run("ps", "-aq", "--no-trunc", "--filter", "status=running") == stranger
        assert not docker.containers()
    finally:
        for run in runs.values():
            run.kill()
        docker.run("rm", "--force", stranger, *docker.containers())


def test_a_run_of_the_same_name_and_path_elsewhere_keeps_its_sandboxes(docker, tmp_path):
    """Two machines share a daemon. Each has a log folder of its own at one path, so here they take turns."""
    space = Workspace(tmp_path, [command_row("a", solution="sleep 999")], ON_DOCKER)

    def label_of_a_killed_run():
        run = space.start("--run-id", "same")
        try:
            name = wait_for(lambda: set(docker.run("ps", "--quiet").split()) - set(theirs)).pop()
            return docker.run("inspect", "--format", '{{index .Config.Labels "uni-agent.run"}}', name)
        finally:
            run.kill()
            run.communicate()

    theirs = []
    try:
        first = label_of_a_killed_run()
        theirs = docker.run("ps", "--quiet").split()
        space.log_dir.rename(tmp_path / "on-the-other-machine")
        assert label_of_a_killed_run() != first
        assert uni_agent("clean", "--log-dir", space.log_dir, "--provider", "docker").returncode == 0
        assert docker.run("ps", "--all", "--quiet").split() == theirs
    finally:
        docker.run("rm", "--force", *docker.containers())


def test_clean_goes_on_past_a_daemon_that_is_down():
    unasked, asked = uni_agent("clean"), uni_agent("clean", "--provider", "docker", "--provider", "local")
    assert (unasked.returncode, asked.returncode) == (0, 2)
    assert unasked.stdout == asked.stdout == "local: removed 0 sandboxes\n"
    assert "cannot reach its daemon" in unasked.stderr


def test_doctor_passes_a_run_that_would_work(docker, tmp_path):
    asked = []
    space = Workspace(tmp_path, config={**ON_DOCKER, "agent": {"name": "react"}})
    with ScriptedModel(lambda request: asked.append(request.tools) or Turn(shell="echo ok")) as model:
        done = space.run(model=model, command=DOCTOR)
    assert [line.split()[:2] for line in done.out.splitlines()] == [
        *(["ok", step] for step in ("input:", "provider", "sandbox", "endpoint")),
        ["Ready."],
    ]
    assert (done.status, asked, docker.containers(), space.log_dir.exists()) == (0, [["shell"]], [], False)


@pytest.mark.parametrize(
    ("setting", "turn", "status", "said"),
    [
        ("sandbox.image=absent", Turn(content="I would run it."), 1, ["uni-agent images pull", "tool parser"]),
        (
            "sandbox.provider=docker",
            Turn(status=401, content="bad sk-not-to-be-shown"),
            2,
            ["DOCKER_HOST", "--api-key"],
        ),
    ],
)
def test_doctor_names_each_thing_that_would_fail(setting, turn, status, said, tmp_path):
    with ScriptedModel(replay(turn)) as model:
        done = Workspace(tmp_path).run("--set", setting, "--api-key", "sk-not-to-be-shown", model=model, command=DOCTOR)
    failures = [line for line in done.out.splitlines() if line.startswith("FAILED")]
    assert [fix in line for fix, line in zip(said, failures, strict=True)] == [True, True]
    assert done.status == status
    assert "sk-not-to-be-shown" not in done.out + done.err


async def test_doctor_tries_the_engine_behind_the_runs_own_gateway(tmp_path):
    space = Workspace(tmp_path)
    async with ScriptedEngine([call_text("qwen3_coder", "shell", command="echo ok"), "No."]) as engine:
        flags = ["--model-path", checkpoint(), "--engine-url", engine.url]
        good, mute = [await asyncio.to_thread(space.run, *flags, command=DOCTOR) for _ in range(2)]
    gone = await asyncio.to_thread(space.run, *flags, command=DOCTOR)
    assert (good.status, "ok      engine for command: the model called a tool" in good.out) == (0, True)
    assert (mute.status, "--tool-parser fits" in mute.out) == (1, True)
    assert (gone.status, "FAILED  gateway: no engine answers" in gone.out) == (2, True)


def test_a_terminated_doctor_leaves_no_container(docker, tmp_path):
    space = Workspace(tmp_path, [command_row("a", setup="sleep 999")], ON_DOCKER)
    doctor = space.start(command=DOCTOR)
    wait_for(docker.containers)
    doctor.terminate()
    assert (space.finish(doctor).status, docker.containers()) == (130, [])


def test_the_demo_uses_docker_where_there_is_no_bubblewrap(docker, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/docker").symlink_to(shutil.which("docker"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("BASE_URL", raising=False)
    result = tmp_path / "result.json"
    done = uni_agent("demo", "--set", f"sandbox.image={DEBIAN}", "--log-dir", tmp_path, "--result-path", result)
    assert (done.returncode, done.stdout.startswith("Using Docker")) == (0, True), done
    assert json.loads(result.read_text())["counts"] == {"resolved": 2, "wrong_answer": 1, "timeout": 0, "error": 0}
