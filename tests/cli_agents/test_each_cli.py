"""What holds for all three CLIs."""

import json

import pytest

from tests.cli_agents.conftest import CLIS, KEY, MINI_SUBMIT
from tests.support.runs import replay
from uni_agent.agents import load_agent
from uni_agent.errors import Kind
from uni_agent.results.conversation import Conversation, read_conversation
from uni_agent.results.record import Stop
from uni_agent.scripted import Turn

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", CLIS)]
VLLM_OVERFLOW = "This model's maximum context length is 4096 tokens. However, you requested 9000 tokens."

HELPER = "$(grep -lz ^UA= /proc/[0-9]*/environ | cut -d/ -f3)"
CLI = "$(pgrep -x 'claude|codex|mini-runtime')"


async def test_it_works_and_is_recorded(rollout, name):
    system, user = "-s 'é\x7f😀\" {{ x }} $(id) " * 8000 + "end", "--u evaluate.py {% if %} `id`\\ " * 8000 + "end"
    commands = [
        Turn(content="I look.", reasoning="Hmm.", shell="pkill -f 'evaluate.p[y]'; echo $FROM_RC $PYTHONPATH; pwd"),
        f"cat /proc/[0-9]*/environ | grep -rlas '{KEY[:-1]}[3]' - /.uni-agent/agent; echo searched",
        f"kill -9 {HELPER}; echo killed",
        MINI_SUBMIT,
    ]
    done = await rollout(
        name,
        replay(*commands),
        messages=[{"role": "system", "content": system}, {"role": "user", "content": user}],
        model={"temperature": 0.25, "top_k": 3, "max_tokens_per_turn": 999},
        first="echo 'export FROM_RC=active PYTHONPATH=/x' >>~/.bashrc; mkdir /x; echo 'exit(9)' >/x/yaml.py",
        then="ls -A /testbed",
    )
    assert done.ending == (Stop.SUBMITTED if name == "mini_swe_agent" else Stop.FINISHED)
    request = done.requests[0]
    assert system in request.prompt and user in request.prompt
    assert request.headers["Authorization"] == f"Bearer {KEY}"
    assert [request.body[key] for key in ("model", "temperature", "top_k")] == ["the-model", 0.25, 3]
    assert request.body.get("max_tokens", request.body.get("max_output_tokens")) == 999
    assert (done.steps[0]["message"], done.steps[0]["reasoning_content"]) == ("I look.", "Hmm.")
    assert "active /x" in done.seen(0) and "/testbed" in done.seen(0)
    assert "searched" in done.seen(1) and "/.uni-agent" not in done.seen(1) and "standard input" not in done.seen(1)
    assert "killed" in done.seen(2) and "usage" not in done.seen(2)
    assert len(done.steps) == len(done.requests) == done.record.steps
    assert all(
        step["metrics"]["prompt_tokens"] > 1000 and step["metrics"]["completion_tokens"] > 1 for step in done.steps
    )
    assert done.record.agent_version == load_agent(name).version
    assert done.after == ""
    messages, tools = done.result.messages, [tool["function"]["name"] for tool in done.result.tools]
    assert messages[0]["role"] == "system" and len(messages[0]["content"]) > 50 and messages[-1]["role"] == "assistant"
    replies = [each for each in messages if each["role"] == "assistant"]
    assert len(replies) == len(done.requests) and tools[0] in request.tools
    assert (replies[0]["content"], replies[0]["reasoning_content"]) == ("I look.", "Hmm.")
    assert messages[messages.index(replies[0]) + 1]["tool_call_id"] == replies[0]["tool_calls"][0]["id"]
    assert done.result.answer == ("I look." if name == "mini_swe_agent" else "Done.")
    assert read_conversation(done.folder) == Conversation(messages, done.result.tools)
    assert (done.folder / "conversation.jsonl").stat().st_size < 1.2 * len(json.dumps([messages, done.result.tools]))


async def test_its_own_retries_do_not_multiply_ours(rollout, name):
    done = await rollout(name, replay("true", Turn(status=429, retry_after="0")), model={"max_retries": 2})
    assert done.ending in (Kind.RATE_LIMITED, Kind.OUTAGE)
    assert sum(request.turn == 1 for request in done.requests) == 3


async def test_a_refused_key_is_a_fault(rollout, name):
    assert (await rollout(name, replay(Turn(status=403)))).ending == Kind.MODEL_AUTH


async def test_running_out_of_context_is_graded(rollout, name):
    done = await rollout(name, lambda _: Turn(status=400, content=VLLM_OVERFLOW), verbose=True)
    assert done.ending == Stop.CONTEXT
    assert name != "claude_code" or '"terminal_reason":"prompt_too_long"' in done.log


async def test_replies_that_are_all_cut_off_are_graded(rollout, name):
    done = await rollout(name, lambda _: Turn(content="And so", cut_off=True))
    assert done.ending == Stop.MAX_TOKENS


async def test_killing_itself_is_the_agents_doing(rollout, name):
    done = await rollout(name, replay("kill -9 -1"))
    assert done.ending == "agent_killed"
    assert "kill -9 -1" in done.log.partition("[call]")[2]


async def test_a_crash_that_the_agent_brings_about_earns_it_no_error(rollout, name):
    done = await rollout(name, replay(f"kill -ABRT {CLI}; sleep 5"))
    assert done.ending == "agent_killed"


async def test_a_cut_off_call_is_not_run_and_the_model_is_told(rollout, name):
    turns = [
        Turn(content="I will", shell="touch harm", cut_off=True),
        Turn(shell="touch done"),
        Turn(shell=MINI_SUBMIT),
    ]
    done = await rollout(name, lambda _: turns.pop(0) if turns else Turn(content="Done."), then="ls /testbed")
    assert (done.ending in (Stop.FINISHED, Stop.SUBMITTED), done.after) == (True, "done\n")
    told = [each["content"] for each in done.result.messages[2:] if each["role"] == "user"]
    assert any("token limit" in text for text in told) and "harm" not in str(done.requests[-1].body)


async def test_a_reply_with_a_bad_ending_is_asked_for_again(rollout, name):
    turns = [Turn(shell="touch harm", ending="network_error"), Turn(shell="touch done"), Turn(shell=MINI_SUBMIT)]
    done = await rollout(name, lambda _: turns.pop(0) if turns else Turn(content="Done."), then="ls /testbed")
    assert done.after == "done\n"
