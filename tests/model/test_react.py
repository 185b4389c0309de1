"""ReAct against a scripted model over HTTP, in a real sandbox."""

import time

import pytest

import uni_agent
from tests.support.runs import SUBMIT, Workspace, replay
from uni_agent.scripted import Call, ScriptedModel, Turn

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def react(tmp_path):
    def run(policy, **agent):
        """The rollout's record, and the requests that the model got."""
        space, requests = Workspace(tmp_path, config={"name": "command", "agent": agent}), []
        with ScriptedModel(lambda request: requests.append(request) or policy(request)) as model:
            result = uni_agent.run(
                space.data, space.config, base_url=model.base_url, model="m", api_key="k", log_dir=""
            )
        return result["rollouts"][0], requests

    return run


def test_the_conversation_on_the_wire(react):
    first = Turn(
        content="Two.", reasoning="Hm.", shell="x=1", calls=[Call(name="shell", arguments={"command": "echo $x"})]
    )
    model = {"temperature": 0, "top_k": 5, "max_tokens_per_turn": 99, "extra_body": {"seed": 1}}
    record, requests = react(replay(first, "touch done", SUBMIT), model=model)
    assert (record["outcome"], record["stop_reason"], record["steps"]) == ("resolved", "submitted", 3)
    assert record["prompt_tokens"] > record["completion_tokens"] > 0
    body = requests[1].body
    settings = {key: value for key, value in body.items() if key not in ("messages", "tools")}
    assert settings == {"model": "m", "temperature": 0, "top_k": 5, "max_tokens": 99, "seed": 1} | STREAMED
    assert requests[1].headers["Authorization"] == "Bearer k"
    assert requests[1].tools == ["str_replace_editor", "shell", "submit"]
    assert body["tools"][0]["function"]["parameters"]["properties"]["insert_line"]["type"] == "integer"
    _, turn, *results = body["messages"]
    assert (turn["content"], turn["reasoning_content"]) == ("Two.", "Hm.")
    assert [each["tool_call_id"] for each in results] == [call["id"] for call in turn["tool_calls"]]
    assert results[1]["content"] == "1\n[exit status 0]"


@pytest.mark.parametrize(
    "arguments", ['{"command": "ls', "[1]", '{"command": "\\ud800"}', '{"a":' * 300 + "1" + "}" * 300], ids=range(4)
)
def test_a_malformed_call_is_an_observation(react, arguments):
    record, requests = react(replay(Turn(calls=[Call(name="shell", arguments=arguments)]), "touch done"))
    assert (record["outcome"], record["stop_reason"]) == ("resolved", "finished")
    turn, result = requests[1].body["messages"][1:]
    assert result["content"].startswith("Error") and turn["tool_calls"][0]["function"]["arguments"] == "{}"


def test_a_submit_beside_a_malformed_call_does_not_end_the_episode(react):
    hasty = Turn(calls=[Call(name="shell", arguments='{"command": "touch done'), Call(name="submit", arguments={})])
    record, requests = react(replay(hasty, "touch done", SUBMIT))
    assert (record["outcome"], record["stop_reason"], record["steps"]) == ("resolved", "submitted", 3)
    assert "has not ended" in requests[1].body["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("agent", "then", "stop", "steps"),
    [
        ({"max_steps": 3}, Turn(shell="true"), "max_steps", 3),
        ({"model": {"max_total_tokens": 3000}}, Turn(shell="seq 3000"), "max_tokens", 2),
        ({"model": {"max_tokens_per_turn": 99}}, Turn(content="I was sayi", cut_off=True), "max_tokens", 5),
        ({"max_steps": 7}, Turn(content="I was sayi", cut_off=True), "max_tokens", 7),
        ({}, Turn(status=400, content="This model's maximum context length is 9 tokens"), "context_overflow", 1),
        ({"action_timeout": 0.5, "timeout_budget": 1}, Turn(shell="sleep 99"), "timeout_budget", 3),
    ],
)
def test_an_agent_that_runs_out_is_still_graded(react, agent, then, stop, steps):
    record, _ = react(lambda request: then if request.turn else Turn(shell="touch done"), **agent)
    assert (record["outcome"], record["stop_reason"], record["steps"], record["attempts"]) == (
        "resolved",
        stop,
        steps,
        1,
    )


def test_a_cap_that_does_not_fit_the_context_is_dropped(react):
    refusal = Turn(status=400, content="'max_tokens' is too large. This model's maximum context length is 4096")
    record, requests = react(
        lambda request: refusal if "max_tokens" in request.body else replay("touch done")(request),
        model={"max_tokens_per_turn": 4096},
    )
    assert (record["outcome"], record["stop_reason"], len(requests)) == ("resolved", "finished", 4)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "outcome"), [("touch done; sleep 99", "resolved"), ("sleep 99", "timeout")])
def test_run_timeout(react, command, outcome):
    record, _ = react(replay(command), run_timeout=2)
    assert (record["outcome"], record["stop_reason"], record["attempts"]) == (outcome, "run_timeout", 1)


@pytest.mark.slow
def test_retry_after_is_honoured_and_is_not_the_agents_time(react):
    times = []

    def policy(request):
        times.append(time.monotonic())
        return Turn(status=429, retry_after="4") if len(times) == 1 else replay("touch done")(request)

    record, _ = react(policy, run_timeout=3)
    assert (record["stop_reason"], record["attempts"]) == ("finished", 1) and times[1] - times[0] > 3.9


def test_killing_everything_is_an_observation(react):
    record, _ = react(replay("kill -9 -1; kill -9 $$", "exit", "touch done"))
    assert (record["outcome"], record["attempts"]) == ("resolved", 1)


@pytest.mark.slow
def test_an_agent_that_destroys_its_sandbox_gets_no_second_go(react):
    record, _ = react(replay("touch done; rm -f /usr/bin/bash /bin/bash; kill -9 -1; kill -9 $$"))
    assert (record["outcome"], record["attempts"], record["flags"]) == ("wrong_answer", 1, ["sandbox_wrecked"])
