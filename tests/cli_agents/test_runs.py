"""`uni-agent run` with the real CLIs."""

import asyncio
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli_agents.conftest import CLIS, KEY, MINI_SUBMIT
from tests.support.clis import cli_env
from tests.support.parts import LOOPBACK_ONLY, ROOT, swe_images
from tests.support.podman import django_instance, docker_with_django  # noqa: F401
from tests.support.runs import Workspace, command_row, processes_naming, replay
from uni_agent.results.conversation import read_conversation
from uni_agent.scripted import ScriptedModel, Turn
from uni_agent.tasks.swe_bench.preprocess import convert

pytestmark = pytest.mark.slow


def resolve_django(folder, name, provider, path):
    instance = django_instance()
    env = {**cli_env(name), "UNI_AGENT_IMAGES": str(swe_images() / "images"), "API_KEY": KEY}
    space = Workspace(folder, [convert(instance, "test")], env=env)
    space.config = ROOT / f"examples/quickstart/inference/task_config_{name}.yaml"
    in_environment = '[ "$(command -v python)" = /opt/miniconda3/envs/testbed/bin/python ]'
    fix = replay(f"{in_environment} && printf %s {shlex.quote(instance['patch'])} | git apply", MINI_SUBMIT)

    def policy(request):
        return fix(request) if instance["problem_statement"].strip() in request.prompt else Turn(status=400)

    with ScriptedModel(policy) as model:
        flags = ["--set", f"sandbox.provider={provider}", "--set", "sandbox.grading_network=false"]
        run = space.run(*flags, "--base-url", model.base_url.removesuffix("/v1") + path, model=model)
    assert (run.status, run.outcomes, run.result["rollouts"][0]["flags"]) == (0, ["resolved"], [])
    assert (run.folder() / "patch.diff").read_text().count("diff --git") == instance["patch"].count("diff --git")
    assert run.trajectory()["final_metrics"]["total_completion_tokens"] > 0
    assert not any(KEY.encode() in file.read_bytes() for file in run.folder().iterdir())


@pytest.mark.parametrize("name", CLIS)
def test_the_shipped_config_resolves_a_real_instance_with_no_network(tmp_path, name):
    resolve_django(tmp_path, name, "local", "/api/compatible" if name == "claude_code" else "/api/v3")


def test_claude_code_resolves_a_real_instance_on_docker(tmp_path, docker_with_django):  # noqa: F811
    resolve_django(tmp_path, "claude_code", "docker", "/v1")
    assert not docker_with_django.containers()


def test_32_claude_codes_run_at_once_and_leave_no_process(tmp_path):
    mark, everyone = f"left-by-{tmp_path.parent.name}-{id(tmp_path)}", asyncio.Barrier(32)
    agent = {"name": "claude_code", "extra_args": ["--name", mark]}
    space = Workspace(tmp_path, config={"name": "command", "agent": agent}, env=cli_env("claude_code"))
    running = set()

    async def policy(request):
        if request.turn == 1 and await everyone.wait() == 0:
            running.update(processes_naming(mark))
        await everyone.wait()
        return replay(f"setsid bash -c 'sleep 600; : {mark}' >/dev/null 2>&1 & touch done")(request)

    with ScriptedModel(policy) as model:
        run = space.run("--n", 32, "--concurrency", 32, model=model)
    assert run.outcomes == ["resolved"] * 32
    assert len(running) >= 64
    assert processes_naming(mark) == processes_naming(str(space.sandboxes)) == []


def test_at_run_timeout_the_cli_and_its_children_are_gone_before_grading(tmp_path):
    left = "pgrep -x 'claude|sleep'"  # a killed process is listed until the kernel has freed its memory
    gone = f"for i in $(seq 100); do {left} || break; sleep 0.1; done; test -e started && ! {left}"
    config = {"name": "command", "agent": {"name": "claude_code", "run_timeout": 15}}
    space = Workspace(tmp_path, [command_row("a", verify=gone)], config, cli_env("claude_code"))
    with ScriptedModel(replay("setsid sleep 600 >/dev/null 2>&1 & touch started; sleep 100")) as model:
        run = space.run(model=model)
    assert (run.outcomes, run.result["rollouts"][0]["stop_reason"]) == (["resolved"], "run_timeout")
    assert run.trajectory()["steps"][-1]["tool_calls"][0]["function_name"] == "Bash"


@pytest.mark.parametrize("name", CLIS)
def test_a_direct_connection(tmp_path, name):
    cli_env(name)
    code = f"from {__name__} import run_directly; run_directly({str(tmp_path)!r}, {name!r})"
    subprocess.run([*LOOPBACK_ONLY, sys.executable, "-c", code], cwd=ROOT, check=True)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["outcomes"] == [["resolved", None], ["error", "model_auth"]]
    assert seen["metered"]
    assert seen["keys"] == [f"Bearer {KEY}"]
    assert seen["teams"] == ["blue"] and seen["roles"][:4] == ["user", "assistant", "tool", "assistant"]
    assert seen["top_k"] == [None if name == "codex" else 3]


def run_directly(folder, name):
    """The model has an address that is not loopback, in this process's network, which leads nowhere else."""
    subprocess.run(["ip", "address", "add", "10.9.9.9/32", "dev", "lo"], check=True)
    agent = {
        "name": name,
        "connection": "direct",
        "model": {"max_retries": 0, "headers": {"X-Team": "blue"}} | ({} if name == "codex" else {"top_k": 3}),
    }
    config = {"name": "command", "agent": agent, "sandbox": {"network": True}}
    space = Workspace(folder, [command_row("a"), command_row("b")], config, {**cli_env(name), "API_KEY": KEY})
    requests = []

    def policy(request):
        requests.append(request)
        return replay("touch done", MINI_SUBMIT if "Task a." in request.prompt else Turn(status=403))(request)

    with ScriptedModel(policy) as model:
        assert "cannot connect directly to the host's loopback" in space.run(model=model).out
    requests.clear()
    with ScriptedModel(policy, host="10.9.9.9") as model:
        run = space.run(model=model)
    records = [json.loads((run.folder(index) / "record.json").read_text()) for index in (0, 1)]
    seen = {
        "outcomes": [(record["outcome"], record["error_kind"]) for record in records],
        "keys": list({request.headers["Authorization"] for request in requests}),
        "metered": records[0]["usage"]["prompt_tokens"] == records[0]["prompt_tokens"] > 0,
        "teams": list({request.headers.get("X-Team") for request in requests}),
        "roles": [each["role"] for each in read_conversation(run.folder()).messages],
        "top_k": list({request.body.get("top_k") for request in requests}),
    }
    Path(folder, "seen.json").write_text(json.dumps(seen))
