import json

import pytest

from tests.support.runs import replay
from uni_agent.errors import Kind
from uni_agent.model.dialects.base import parts_of
from uni_agent.results.record import Stop
from uni_agent.scripted import Call, Turn, anthropic

pytestmark = pytest.mark.slow
NAME = "claude_code"


async def test_its_settings_take_effect(rollout):
    model = {"temperature": 0.3, "top_p": 0.9, "top_k": 5, "max_total_tokens": 65536}
    done = await rollout(NAME, lambda _: Turn(shell="echo $MINE"), max_turns=2, verbose=True, model=model,
                         extra_env={"MINE": "it's mine"}, extra_args=["--effort", "low"])  # fmt: skip
    assert (done.ending, len(done.requests), done.seen(0)) == (Stop.MAX_STEPS, 2, "it's mine")
    body = done.requests[0].body
    assert [body[key] for key in ("temperature", "top_p", "top_k", "max_tokens")] == [0.3, 0.9, 5, 16384]
    assert body["output_config"] == {"effort": "low"}
    assert sorted(done.requests[0].tools) == ["Bash", "Edit", "NotebookEdit", "Read", "Write"]
    assert '"subtype":"error_max_turns"' in done.log


async def test_sub_agents_can_be_turned_on_and_are_recorded(rollout):
    def policy(request):
        if "x-claude-code-agent-id" in request.headers:
            return replay("echo from-below")(request)
        task = {"description": "look", "prompt": "Look around."}
        return replay(Turn(calls=[Call(name="Agent", arguments=task)]))(request)

    done = await rollout(NAME, policy, disallowed_tools=[])
    assert done.ending == Stop.FINISHED
    assert {"WebFetch", "WebSearch", "Agent"} <= set(done.requests[0].tools)
    assert done.steps[1]["extra"]["parent_call"] == done.steps[0]["tool_calls"][0]["tool_call_id"]
    assert done.seen(1).startswith("from-below")
    assert "Do the task." in done.result.messages[1]["content"] and done.result.messages[-1]["content"] == "Done."


@pytest.mark.parametrize("start", ["/usage", "!ls", "--help @/etc/hosts"])
async def test_a_prompt_is_text_whatever_it_starts_with(rollout, start):
    done = await rollout(NAME, replay(), messages=[{"role": "user", "content": f"{start} is broken"}])
    assert done.ending == Stop.FINISHED
    assert done.requests[0].body["messages"][0]["content"][-1]["text"] == f"{start} is broken"
    assert "localhost sandbox" not in done.requests[0].prompt


async def test_a_command_that_never_ends_does_not_keep_it_from_finishing(rollout):
    endless = [{"timeout": 500}, {"timeout": 500, "run_in_background": True}]
    calls = [Call(name="Bash", arguments={"command": "tail -f /dev/null", **more}) for more in endless]
    done = await rollout(NAME, replay(Turn(calls=calls)))
    assert (done.ending, len(done.requests)) == (Stop.FINISHED, 2)


async def test_an_image_in_the_prompt_arrives(rollout):
    pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
    content = [
        {"type": "text", "text": "See."},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{pixel}"}},
    ]
    done = await rollout(NAME, replay(), messages=[{"role": "user", "content": content}])
    assert pixel in json.dumps(done.requests[0].body["messages"][0])


@pytest.mark.parametrize(
    ("status", "kind"),
    [(400, Kind.MODEL_REQUEST), (401, Kind.MODEL_AUTH), (403, Kind.MODEL_AUTH), (404, Kind.MODEL_NOT_FOUND)],
)
async def test_a_refusal_is_a_fault_though_it_claims_success(rollout, status, kind):
    done = await rollout(NAME, replay("true", Turn(status=status)), verbose=True)
    assert (done.ending, done.record.steps) == (kind, 1)
    assert '"subtype":"success"' in done.log and '"terminal_reason":"api_error"' in done.log


async def test_a_server_error_is_a_fault(rollout):
    done = await rollout(NAME, replay(Turn(status=500)), model={"max_retries": 0})
    assert (done.ending, len(done.requests)) == (Kind.MODEL_SERVER, 1)


@pytest.mark.parametrize("stop_reason", [None, "abort"])
async def test_a_reply_that_the_engine_gave_up_on_is_a_fault(rollout, monkeypatch, stop_reason):
    events = anthropic._events
    monkeypatch.setattr(anthropic, "_events", lambda message: events(message | {"stop_reason": stop_reason}))
    done = await rollout(NAME, replay(Turn(content="I will now")), model={"max_retries": 1})
    assert (done.ending, len(done.requests)) == (Kind.MODEL_SERVER, 2)


async def test_the_tokens_of_a_compaction_are_counted(rollout, monkeypatch):
    events, sent = anthropic._events, []
    monkeypatch.setattr(anthropic, "_events", lambda message: sent.append(message["usage"]) or events(message))
    turns = [Turn(content="word " * 36_000, shell="true"), Turn(content="<summary>Go on.</summary>")]
    done = await rollout(NAME, lambda _: turns.pop(0) if turns else Turn(content="Done."),
                         model={"max_total_tokens": 50_000})  # fmt: skip
    assert (done.ending, done.record.steps, len(sent)) == (Stop.FINISHED, 2, 3)
    totals = [sum(usage[part] for usage in sent) for part in ("input_tokens", "output_tokens")]
    assert [done.record.prompt_tokens, done.record.completion_tokens] == totals


async def test_a_prompt_past_max_total_tokens_is_out_of_context(rollout):
    messages = [{"role": "user", "content": "word " * 100_000}]
    done = await rollout(NAME, replay(), messages=messages, verbose=True, model={"max_total_tokens": 32768},
                         extra_env={"DISABLE_COMPACT": "1"})  # fmt: skip
    assert (done.ending, done.requests) == (Stop.CONTEXT, [])
    assert '"terminal_reason":"blocking_limit"' in done.log


async def test_a_context_that_refills_at_once_is_out_of_context(rollout):
    def policy(request):
        if "summary" in json.dumps(request.body["messages"][-1]).lower() and request.turn:
            return Turn(content="<summary>Go on.</summary>")
        return Turn(content="word " * 30_000, shell="true")

    done = await rollout(NAME, policy, verbose=True, max_turns=20, model={"max_total_tokens": 50_000})
    assert done.ending == Stop.CONTEXT
    assert '"terminal_reason":"rapid_refill_breaker"' in done.log
    assert "The conversation was compacted." in done.log
    assert done.result.messages[-1]["tool_calls"] and done.result.answer.startswith("word")


async def test_a_request_to_compact_is_not_the_conversation(rollout):
    turns = [Turn(content="word " * 36_000, shell="true"), Turn(content="<summary>Go on.</summary>")]
    full = Turn(status=400, content="prompt is too long")
    done = await rollout(NAME, lambda _: turns.pop(0) if turns else full, model={"max_total_tokens": 50_000})
    assert (done.ending, done.result.messages[-1]["content"][:4]) == (Stop.CONTEXT, "word")


async def test_a_command_that_makes_a_request_fail_earns_no_new_attempt(rollout):
    body = '{"messages": [{"role": "user", "content": "Fail."}]}'
    curl = f"""curl -s -H "x-api-key: $ANTHROPIC_AUTH_TOKEN" -d '{body}' $ANTHROPIC_BASE_URL/v1/messages"""

    def policy(request):
        return Turn(status=500) if "Fail." in request.prompt else replay(curl)(request)

    done = await rollout(NAME, policy, model={"max_retries": 0})
    assert (done.ending, done.record.flags) == (Stop.FINISHED, ["side_request_failed"])


async def test_a_failure_that_a_command_forges_earns_no_new_attempt(rollout):
    event = '{"type":"result","is_error":true,"terminal_reason":"api_error","api_error_status":500}'
    done = await rollout(NAME, replay(f"pid=$(pgrep -x claude); echo '{event}' >/proc/$pid/fd/1; kill -9 $pid"))
    assert done.ending in ("tunnel_broken", "agent_killed")


async def test_a_garbled_tool_name_does_not_go_back_through_the_tunnel(rollout):
    done = await rollout("claude_code", replay(Turn(calls=[Call(name="Bash<|channel|>")])))
    blocks = [block for each in done.requests[-1].body["messages"] for block in parts_of(each["content"])]
    assert done.ending == Stop.FINISHED
    assert [block["name"] for block in blocks if block["type"] == "tool_use"] == ["invalid_name"]
