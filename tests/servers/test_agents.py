"""The real agents on the real vLLM and SGLang servers, which sample a script with Qwen's tokenizer and template."""

import json
import shlex

import pytest

from tests.servers.kit import assert_logprobs_match, gateway_flags
from tests.support.clis import cli_env
from tests.support.parts import ROOT, UNI_AGENT, swe_images
from tests.support.podman import django_instance
from tests.support.qwen import call_text, load_tokenizer
from tests.support.runs import Workspace
from tests.support.servers import TOOL_PARSER, by_turn, serve, tiny_qwen
from tests.support.wheel import wheel_env
from uni_agent.tasks.swe_bench.preprocess import convert

pytestmark = pytest.mark.slow

CONTEXT = 30000  # less than the 32,000 tokens that Claude Code asks for in each reply
SHELLS = {
    "react": ("shell", "command"),
    "claude_code": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "mini_swe_agent": ("bash", "command"),
}
each_agent = pytest.mark.parametrize("agent", list(SHELLS))
each_route = pytest.mark.parametrize("route", ["direct", "gateway"])


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def started(request):
    """Default settings with a tool parser and no reasoning parser. SGLang is set to give raw logprobs."""
    kind, env = request.param, {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
    cli_env("claude_code", "codex", "mini_swe_agent")
    with serve(kind, tiny_qwen(), *TOOL_PARSER[kind], context=CONTEXT, scripted=True, env=env) as server:
        yield server


@pytest.fixture
def server(started):
    started.script, started.prompts = lambda prompt: None, []
    with started.network.entered():
        yield started


def shell(agent, command):
    name, parameter = SHELLS[agent]
    return call_text("qwen3_coder", name, **{parameter: command})


def finish(agent):
    endings = {"react": call_text("qwen3_coder", "submit")}
    endings["mini_swe_agent"] = shell(agent, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    return endings.get(agent, "Done.")


def run_agent(server, folder, agent, route, **model):
    config = {"name": "command", "agent": {"name": agent, "model": model}}
    space = Workspace(folder, config=config, env=cli_env(*{agent} - {"react"}))
    direct = ["--base-url", server.base_url, "--model", server.name]
    return space.run(*(direct if route == "direct" else gateway_flags(server)))


def assert_tokens_are_the_servers(run, server, replies):
    """The one trajectory begins with each prompt that the model saw, and has mask 1 on just what it wrote."""
    (trajectory,) = json.loads((run.folder() / "tokens.json").read_text())["trajectories"]
    ids = trajectory["prompt_ids"] + trajectory["response_ids"]
    for prompt in server.prompts[-len(replies) :]:
        assert ids[: len(prompt)] == prompt
    pairs = zip(trajectory["response_ids"], trajectory["response_mask"], strict=True)
    sampled = load_tokenizer().decode([token for token, mask in pairs if mask], skip_special_tokens=False)
    assert sampled == "".join(f"{reply}<|im_end|>" for reply in replies)
    assert trajectory["logprobs_kind"] == "raw"


@each_route
@each_agent
def test_each_agent_resolves_a_task(server, tmp_path, agent, route):
    replies = ["I will make the file.\n\n" + shell(agent, "touch done; echo $((6 * 7))th"), finish(agent)]
    server.script = by_turn(replies)
    run = run_agent(server, tmp_path, agent, route)
    assert (run.status, run.outcomes) == (0, ["resolved"])
    assert "42th" in load_tokenizer().decode(server.prompts[-1])
    if route == "gateway":
        assert_tokens_are_the_servers(run, server, replies)


@pytest.mark.parametrize("started", ["vllm"], indirect=True)
@pytest.mark.parametrize("agent", ["react", "claude_code"])
def test_from_a_wheel_an_agent_resolves_a_real_instance_through_the_gateway(started, tmp_path, agent):
    instance, command = django_instance(), [wheel_env() / "uni-agent", "run"]
    env = cli_env("claude_code") | {"UNI_AGENT_IMAGES": str(swe_images() / "images")}
    space = Workspace(tmp_path, [convert(instance, "test")], env=env)
    space.config = ROOT / f"examples/quickstart/inference/task_config_{agent}.yaml"
    replies = [shell(agent, f"printf %s {shlex.quote(instance['patch'])} | git apply"), finish(agent)]
    started.script = by_turn(replies)
    flags = ["--set", "sandbox.provider=local", "--set", "sandbox.grading_network=false"]
    with started.network.entered():
        run = space.run(*flags, *gateway_flags(started), command=command)
    assert (run.status, run.outcomes, run.result["rollouts"][0]["flags"]) == (0, ["resolved"], [])
    assert instance["problem_statement"].strip() in load_tokenizer().decode(started.prompts[-1])
    assert_tokens_are_the_servers(run, started, replies)


@each_route
@pytest.mark.parametrize("wire", ["messages", "responses"])
def test_react_resolves_a_task_on_the_other_wires(server, tmp_path, wire, route):
    replies = ["I will make the file.\n\n" + shell("react", "touch done"), finish("react")]
    server.script = by_turn(replies)
    space = Workspace(tmp_path, config={"name": "command", "agent": {"wire": wire}})
    run = space.run(*(["--base-url", server.base_url] if route == "direct" else gateway_flags(server)))
    assert (run.status, run.outcomes, run.result["rollouts"][0]["stop_reason"]) == (0, ["resolved"], "submitted")
    if route == "gateway":
        assert_tokens_are_the_servers(run, server, replies)


async def test_raw_logprobs_match_a_fresh_forward_pass(server):
    await assert_logprobs_match(server, "raw")


def test_doctor_names_the_flag_that_a_trainer_needs(server, tmp_path):
    server.script = lambda prompt: shell("react", "echo ok")
    run = Workspace(tmp_path).run(*gateway_flags(server), command=[*UNI_AGENT, "doctor"])
    flag = {"vllm": "with --logprobs-mode processed_logprobs", "sglang": "without SGLANG_RETURN_ORIGINAL_LOGPROB"}
    assert run.status == 0 and "logprobs: raw: " in run.out and flag[server.kind] in run.out
