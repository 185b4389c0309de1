"""The real agents on the real vLLM and SGLang servers, which sample a script with Qwen's tokenizer and template."""

import json
import re
import shlex

import pytest

from tests.servers.kit import assert_logprobs_match, gateway_flags
from tests.support.clis import cli_env
from tests.support.parts import ROOT, UNI_AGENT, swe_images
from tests.support.podman import django_instance
from tests.support.qwen import call_text, load_tokenizer
from tests.support.runs import Workspace, command_row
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


def run_agent(server, folder, agent, route, rows=None, **model):
    """No --model is given, so each agent must use the one that is served."""
    config = {"name": "command", "agent": {"name": agent, "model": model}}
    space = Workspace(folder, rows, config, env=cli_env(*{agent} - {"react"}))
    flags = ["--base-url", server.base_url] if route == "direct" else gateway_flags(server)
    return space.run(*flags, "--concurrency", 1)  # so that a row finds the one before it in the prefix cache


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
    """Each asks for more tokens than the context has: Claude Code does so by default."""
    replies = ["I will make the file.\n\n" + shell(agent, "touch done; echo $((6 * 7))th"), finish(agent)]
    server.script = by_turn(replies)
    model = {} if agent == "claude_code" else {"max_tokens_per_turn": 2 * CONTEXT}
    run = run_agent(server, tmp_path, agent, route, **model)
    assert (run.status, run.outcomes) == (0, ["resolved"])
    assert "42th" in load_tokenizer().decode(server.prompts[-1])
    if route == "gateway":
        assert_tokens_are_the_servers(run, server, replies)


@each_agent
def test_no_call_of_a_reply_that_was_cut_off_is_run_and_the_episode_goes_on(server, tmp_path, agent):
    prompts, route = [], {"vllm": "direct", "sglang": "gateway"}[server.kind]  # one route on each, to save time

    def script(prompt):
        prompts.append(prompt)
        if len(prompts) == 1:
            return shell(agent, "touch first") + "\n" + shell(agent, "touch second; : " + "word " * 200)
        return finish(agent) if "42th" in prompt else shell(agent, "touch done; echo $((6 * 7))th")

    server.script = script
    row = command_row("a", verify="test -e done -a ! -e first -a ! -e second")
    run = run_agent(server, tmp_path, agent, route, [row], max_tokens_per_turn=100)
    assert (run.status, run.outcomes) == (0, ["resolved"])
    told = prompts[1].removeprefix(prompts[0])
    assert re.search("cut off|token limit", told), told


def test_an_edit_that_lost_its_last_argument_deletes_nothing(server, tmp_path):
    """vLLM's parser returns this call as valid JSON without `new_str`, which would delete `old_str`."""
    edit = {"command": "str_replace", "path": "/tmp/code", "old_str": "keep me", "new_str": "word " * 200}
    check = shell("react", "grep -q 'keep me' /tmp/code && touch done")
    replies = [shell("react", "echo keep me >/tmp/code"), call_text("qwen3_coder", "str_replace_editor", **edit), check]
    server.script = by_turn([*replies, finish("react")])
    run = run_agent(server, tmp_path, "react", "direct", max_tokens_per_turn=100)
    assert (run.status, run.outcomes) == (0, ["resolved"])


@each_route
def test_a_context_that_is_exactly_full_is_graded(server, tmp_path, route):
    """The task's text is padded so that the second prompt ends around the last token of the context."""
    server.script = by_turn([shell("react", "touch done"), finish("react")])
    run_agent(server, tmp_path, "react", route, [command_row("a", prompt="a")])
    free = CONTEXT - len(server.prompts[-1])
    rows = [command_row(f"row{more}", prompt="a" + " a" * (free + more)) for more in (-6, -1, 0, 1)]
    run = run_agent(server, tmp_path, "react", route, rows)
    assert (run.status, run.outcomes) == (0, ["resolved"] * 4)
    assert max(map(len, server.prompts)) == {"vllm": CONTEXT - 1, "sglang": CONTEXT - 6}[server.kind]
    assert {each["stop_reason"] for each in run.result["rollouts"]} <= {"context_overflow", "max_tokens"}


@pytest.mark.parametrize("agent", ["claude_code", "codex", "mini_swe_agent"])
def test_a_cli_that_fills_the_context_is_graded(server, tmp_path, agent):
    fill = shell(agent, "touch done; seq 10000 11500")  # about 9,000 tokens of output
    server.script = lambda prompt: fill if len(server.prompts) < 12 else finish(agent)
    run = run_agent(server, tmp_path, agent, {"vllm": "gateway", "sglang": "direct"}[server.kind])
    assert (run.status, run.outcomes) == (0, ["resolved"])
    assert run.result["rollouts"][0]["stop_reason"] == "context_overflow"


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
