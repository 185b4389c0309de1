"""Only a known good ending counts. The replies are in the shapes that vendors' SDKs and docs give; none was called."""

import json

import pytest

from tests.model.conftest import DONE, USAGE, WORK, call, completion, delta, error
from uni_agent import sse
from uni_agent.errors import Kind
from uni_agent.model import Endpoint, ModelLink
from uni_agent.model.dialects import DIALECTS, Ending
from uni_agent.model.dialects.base import ending_of
from uni_agent.model.endpoint import ModelConfig
from uni_agent.model.supervisor import Supervisor
from uni_agent.results.record import Stop
from uni_agent.usage import Usage

HARM = [call("touch harm")]
PIECE = {"index": 0, **call("touch harm")}


def anthropic(stop_reason, *blocks):
    return {"content": list(blocks), "stop_reason": stop_reason, "usage": {"input_tokens": 5, "output_tokens": 3}}


def responses(status, *items, reason=None):
    return {"status": status, "output": list(items), "incomplete_details": reason and {"reason": reason}}


TEXT = {"type": "text", "text": "Done."}
USE = {"type": "tool_use", "id": "c1", "name": "shell", "input": {"command": "touch harm"}}
SAID = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
FUNCTION = {"type": "function_call", "call_id": "c1", "name": "shell", "arguments": '{"command": "touch harm"}'}


def block_events(block, *stop_reasons, at_start=None):
    return [
        {"type": "message_start", "message": anthropic(at_start)},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "message_delta", "delta": {"stop_reason": reason}} for reason in stop_reasons),
    ]


def closings(*bodies):
    """Events that close a stream of the Responses format, in one chunk."""
    events = ({"type": f"response.{body['status']}", "response": body} for body in bodies)
    return ["".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()]


@pytest.mark.parametrize(
    "reply",
    [
        *(completion(reason, tool_calls=[call()]) for reason in ("stop", "tool_calls", "end_turn", "eos", None)),
        *(completion(tool_calls=[call()], choice={"native_finish_reason": word}) for word in ("STOP", "completed")),
        [delta(tool_calls=[{"index": 0, **call()}]), "[DONE]"],
        f"data: {json.dumps(delta('tool_calls', tool_calls=[call()]))}\n\n",  # a stream that is labelled as JSON
        [delta("null", tool_calls=[call()]), delta("tool_calls"), delta("stop")],
        [delta(content=""), delta(content=[{"type": "thinking"}]), delta("stop", content="So.", tool_calls=[call()])],
        [b": processing\n\n", delta(role="assistant"), delta("tool_calls", tool_calls=[call()])],
    ],
)
async def test_a_good_ending_is_acted_on(play, vendor, reply):
    done = await play(reply, completion(content=""))
    assert (done.ending, done.files, len(vendor.bodies)) == (Stop.FINISHED, ["done"], 2)


@pytest.mark.parametrize(
    "reply",
    [
        completion(None, content="I will"),
        completion(None, tool_calls=[call('{"command": "to', name="bash")]),
        completion(content="", usage={"prompt_tokens": 9, "completion_tokens": 0}),
        *(completion(word, tool_calls=HARM) for word in ("error", "abort", "network_error", "a_new_word")),
        completion("insufficient_system_resource", content="I will"),
        completion(content="I will", choice={"native_finish_reason": "network_error"}),
        completion(content="I will", choice={"provider_specific_fields": {"native_finish_reason": "abort"}}),
        completion(content="I will", choice={"error": {"code": 502, "message": "the provider left"}}),
        {"error": {"code": 502, "message": "the provider left"}},
        {"object": "error", "message": "the engine died", "code": 500},
        {"choices": []},
        "<html>Welcome</html>",
        "",
        [delta(content="I will"), "[DONE]"],
        [delta(tool_calls=[PIECE])],
        [delta(content="I will"), {"error": {"code": 502, "message": "gone"}, **delta("stop")}, "[DONE]"],
        [delta(content="I will"), b'data: {"choi'],
        [delta("abort", content="I will"), delta("stop"), "[DONE]"],
        [delta(content="I will"), b'event: error\ndata: {"code": "Internal", "message": "gone"}\n\n', delta("stop")],
    ],
)
async def test_any_other_ending_is_asked_for_again_and_is_then_a_fault(play, reply):
    done = await play(reply, WORK, DONE)
    assert (done.ending, done.files, done.record.steps) == (Stop.FINISHED, ["done"], 2)
    done = await play(reply, reply, reply, DONE)
    assert (done.ending, done.files) == (Kind.MODEL_SERVER, [])


@pytest.mark.parametrize(
    ("wire", "reply", "ending"),
    [
        ("chat", {"error": {"code": 401, "message": "no key"}}, Kind.MODEL_AUTH),
        ("chat", {"error": {"code": "429", "message": "slow down"}}, Kind.RATE_LIMITED),
        ("chat", completion("content_filter", content="I will"), Kind.CONTENT_FILTER),
        ("chat", error(400, "The response was filtered", code="content_filter"), Kind.CONTENT_FILTER),
        ("chat", completion("model_context_window_exceeded", tool_calls=HARM), Stop.CONTEXT),
        ("messages", anthropic("stop_sequence", TEXT), Stop.FINISHED),
        ("messages", anthropic("refusal", TEXT), Kind.CONTENT_FILTER),
        ("messages", anthropic("pause_turn", TEXT), Kind.MODEL_SERVER),
        ("messages", anthropic("schema_enforcement_failed", USE), Kind.MODEL_SERVER),
        ("messages", anthropic(None, TEXT), Kind.MODEL_SERVER),
        ("messages", anthropic("model_context_window_exceeded", USE), Stop.CONTEXT),
        ("messages", [{"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}], Kind.MODEL_SERVER),
        ("messages", block_events(TEXT, at_start="end_turn"), Kind.MODEL_SERVER),
        ("messages", block_events(TEXT, "error", "end_turn"), Kind.MODEL_SERVER),
        ("messages", anthropic("end_turn", {"type": "text", "text": None}, TEXT), Stop.FINISHED),
        ("responses", closings(responses("failed"), responses("completed", SAID)), Kind.MODEL_SERVER),
        ("responses", responses("completed", SAID), Stop.FINISHED),
        ("responses", responses("failed", FUNCTION), Kind.MODEL_SERVER),
        ("responses", responses("incomplete", SAID, reason="content_filter"), Kind.CONTENT_FILTER),
        ("responses", [{"type": "response.output_item.done", "item": FUNCTION}], Kind.MODEL_SERVER),
        (
            "responses",
            [{"type": "response.failed", "response": {"error": {"code": "context_length_exceeded", "message": "No."}}}],
            Stop.CONTEXT,
        ),
    ],
)
async def test_each_ending_has_its_meaning(play, wire, reply, ending):
    done = await play(reply, wire=wire)
    assert (done.ending, done.files) == (ending, [])


async def test_a_refusal_is_the_models_answer_and_is_flagged(play):
    done = await play(completion(refusal="I will not."))
    assert (done.ending, done.record.flags, done.result.answer) == (Stop.FINISHED, ["refusal"], "I will not.")


@pytest.mark.parametrize(
    ("wire", "cut", "last"),
    [
        ("chat", completion("length", tool_calls=HARM), DONE),
        ("chat", completion("length", content="I was sayi"), DONE),
        ("chat", completion("tool_calls", tool_calls=HARM, usage={**USAGE, "completion_tokens": 99}), DONE),
        ("chat", completion(content="I was sayi", usage={**USAGE, "completion_tokens": 99}), DONE),
        ("chat", [delta("length", tool_calls=[PIECE]), delta("tool_calls"), "[DONE]"], DONE),
        ("messages", block_events(USE, "max_tokens", "tool_use"), anthropic("end_turn", TEXT)),
        ("messages", anthropic("max_tokens", USE), anthropic("end_turn", TEXT)),
        ("responses", responses("incomplete", FUNCTION, reason="max_output_tokens"), responses("completed", SAID)),
    ],
)
async def test_a_call_of_a_cut_off_reply_is_not_run_and_the_model_is_told(play, vendor, wire, cut, last):
    done = await play(cut, last, wire=wire, model={"max_tokens_per_turn": 99})
    assert (done.ending, done.files) == (Stop.FINISHED, [])
    assert "was cut off" in json.dumps(vendor.bodies[1][DIALECTS[wire].history_key][-1])


@pytest.mark.parametrize("lost", [completion("tool_calls", content="Now."), completion("MALFORMED_FUNCTION_CALL")])
async def test_a_lost_call_is_asked_for_again_and_then_the_model_is_told(play, vendor, lost):
    done = await play(lost, lost, lost, WORK, DONE)
    assert (done.ending, done.files) == (Stop.FINISHED, ["done"])
    assert vendor.bodies[2] == vendor.bodies[0] and "could not be read" in vendor.bodies[3]["messages"][-1]["content"]
    assert (await play(lost, max_steps=3, model={"max_retries": 0})).ending == Stop.MAX_STEPS


async def test_a_streamed_call_that_begins_and_never_arrives_is_a_lost_call(play, vendor):
    lost = [{"type": "response.output_item.added", "item": FUNCTION}, *closings(responses("completed", SAID))]
    done = await play(lost, lost, lost, responses("completed", SAID), wire="responses")
    assert (done.files, done.record.flags, len(vendor.bodies)) == ([], ["unreadable_call"], 4)


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    ("wire", "body", "calls"),
    [
        ("chat", completion("tool_calls", content="Done.", tool_calls=HARM), 1),
        ("chat", completion("length", content="Done.", tool_calls=HARM), 0),
        ("messages", anthropic("tool_use", TEXT, USE), 1),
        ("messages", anthropic("max_tokens", TEXT, USE), 0),
        ("responses", responses("completed", SAID, FUNCTION), 1),
        ("responses", responses("incomplete", SAID, FUNCTION, reason="max_output_tokens"), 0),
    ],
)
async def test_a_client_gets_the_form_that_it_asked_for_when_the_server_sends_the_other(
    vendor, wire, body, calls, streams
):
    dialect = DIALECTS[wire]
    vendor.replies = [body if streams else dialect.events(body)]
    link = ModelLink(vendor.pool, Endpoint(vendor.url), ModelConfig())
    data = await link.post(dialect.route, json.dumps({"stream": streams}).encode(), lambda answer: answer.read())
    stream = dialect.stream()
    for event in sse.EventReader().feed(data):
        if event != sse.DONE:
            stream.feed(json.loads(event))
    reply = dialect.read(stream.body() if streams else json.loads(data))
    assert (reply.text, [each.arguments for each in reply.calls]) == ("Done.", [{"command": "touch harm"}] * calls)
    assert ending_of(reply, complete=True) is (Ending.GOOD if calls else Ending.CUT_OFF)


def test_a_cut_off_stream_reaches_a_client_with_one_ending():
    cut, good = responses("incomplete", FUNCTION, reason="max_output_tokens"), responses("completed", FUNCTION)
    events = [{"type": f"response.{body['status']}", "response": body} for body in (cut, good)]
    [ending] = DIALECTS["responses"].stream().cut_off(events)
    assert (ending["type"], ending["response"]["output"]) == ("response.incomplete", [])


@pytest.mark.parametrize(
    ("wire", "usage", "expected"),
    [
        ("chat", {**USAGE, "prompt_tokens_details": {"cached_tokens": 300}, "cost": 0.5}, Usage(500, 300, 7, 0.5)),
        ("chat", {**USAGE, "prompt_tokens_details": None}, Usage(500, 0, 7)),
        ("chat", {**USAGE, "prompt_cache_hit_tokens": 64}, Usage(500, 64, 7)),
        ("chat", {"prompt_tokens": "many", "completion_tokens": -1, "cost": "free"}, Usage()),
        ("responses", {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}}, Usage(9, 4, 0)),
        (
            "messages",
            {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300},
            Usage(321, 20),
        ),
    ],
)
def test_usage_is_read_in_each_vendors_words(wire, usage, expected):
    body = {"chat": DONE, "messages": anthropic("end_turn"), "responses": responses("completed")}[wire]
    assert DIALECTS[wire].read({**body, "usage": usage}).usage == expected


async def test_the_meter_counts_failed_replies_and_a_cost_in_a_header(play, vendor):
    seen, supervisor = [], Supervisor()
    supervisor.replied = lambda usage, **_: seen.append(usage)
    vendor.headers = {"x-litellm-response-cost": "0.25"}
    streamed = [delta("stop", content="Done."), {"choices": [], "usage": USAGE}, "[DONE]"]
    done = await play(completion("abort"), WORK, streamed, supervisor=supervisor)
    assert seen == [Usage(500, 0, 7, 0.25), Usage(500, 0, 7, 0.25), Usage(500, 0, 7)]
    assert (done.record.prompt_tokens, done.record.completion_tokens) == (1500, 21)
