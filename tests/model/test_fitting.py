"""A full context is told from what only looks like one, and requests are fitted to what the server accepts."""

import json

import pytest

from tests.model.conftest import DONE, WORK, call, completion, error
from tests.model.test_replies import TEXT, anthropic
from uni_agent.errors import Kind
from uni_agent.results.record import Stop

CAP = {"max_tokens_per_turn": 20000}


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000"),
        error(400, "maximum context length is 8192 tokens (9000 in the messages, 20000 in the completion)"),
        error(400, "Your input exceeds the context window of this model."),
        error(413, "Too big.", code="context_length_exceeded"),
        error(400, "Input tokens exceed the configured limit of 272000 tokens."),
        error(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        error(400, "Total tokens of image and text exceed max message tokens"),
        error(400, "Invalid request: Your request exceeded model token limit: 262144"),
        error(400, "Range of input length should be [1, 129024]"),
        (400, {"error": "This model's maximum prompt length is 131072 but the request contains 140000 tokens."}),
        error(400, "Prompt exceeds max length", code="1261"),
        error(200, "Prompt exceeds max length", code="1261"),
        error(422, "litellm.ContextWindowExceededError: no"),
        error(400, "max_tokens must be at least 1, got 0."),
        *(error(status, "This model's maximum context length is 4096 tokens") for status in (403, 409, 422)),
    ],
)
async def test_a_full_context_in_each_vendors_words(play, refusal):
    done = await play(WORK, refusal, model=CAP)
    assert (done.ending, done.files) == (Stop.CONTEXT, ["done"])


@pytest.mark.parametrize(
    ("refusal", "kind"),
    [
        ((413, "<html><title>413 Request Entity Too Large</title></html>"), Kind.MODEL_REQUEST),
        (error(413, "Request too large on tokens per minute (TPM): Limit 6000, Requested 6294"), Kind.MODEL_REQUEST),
        (error(400, "Invalid 'user': string too long. Expected a maximum length of 6000"), Kind.MODEL_REQUEST),
        (error(400, "No." + " " * 600 + "Your request said: prompt is too long"), Kind.MODEL_REQUEST),
        (error(400, "This model was retired on March 3, 2026."), Kind.MODEL_REQUEST),
        (error(400, "no healthy upstream at worker-3:2000"), Kind.MODEL_REQUEST),
        (error(400, "Unexpected token < in JSON at position 1873"), Kind.MODEL_REQUEST),
        (error(400, "Unrecognized request argument supplied: context_length"), Kind.MODEL_REQUEST),
        (error(402, "Your prompt exceeds your remaining credits."), Kind.MODEL_AUTH),
        (error(404, "No deployment with a 128k context window was found."), Kind.MODEL_NOT_FOUND),
        (error(500, "Context size has been exceeded."), Kind.MODEL_SERVER),
        (error(429, "Too many tokens, please wait before trying again"), Kind.RATE_LIMITED),
    ],
)
async def test_what_only_looks_like_a_full_context_is_no_verdict(play, refusal, kind):
    flood = completion(tool_calls=[call("seq 9000")])
    assert (await play(flood, refusal, *[refusal] * 2, DONE)).ending == kind


@pytest.mark.parametrize(
    ("context", "message", "command", "ending"),
    [
        (4096, "请求无效", "seq 9000", Stop.CONTEXT),
        (4096, "请求无效", "true", Kind.MODEL_REQUEST),
        (None, "输入超过 4096 个词元", "seq 9000", Stop.CONTEXT),
        (None, "La demande dépasse 4096 jetons", "seq 9000", Stop.CONTEXT),
        (None, "请求无效", "seq 9000", Kind.MODEL_REQUEST),
    ],
)
async def test_the_size_of_a_request_shows_a_full_context(play, vendor, context, message, command, ending):
    vendor.serves(context)
    assert (await play(completion(tool_calls=[call(command)]), error(400, message))).ending == ending


@pytest.mark.parametrize("wire", ["chat", "messages"])
@pytest.mark.parametrize(
    "message",
    [
        "maximum context length is 16384 tokens. You requested more (1000 in the messages, {cap} in the completion)",
        "input length and `max_tokens` exceed context limit: 1000 + {cap} > 16384",
        "Invalid request: Your request exceeded model token limit: 16384",
        "max_tokens={cap} cannot be greater than max_model_len=max_total_tokens=16384.",
        "max_completion_tokens is too large: {cap}.This model supports at most 16384 completion tokens.",
        "maximum context length is 16384 tokens. You requested {cap} output tokens and your prompt contains at least 9",
        "max_tokens: {cap} > 8192, which is the maximum allowed number of output tokens for claude-3-5-haiku-20241022",
    ],
)
async def test_a_cap_that_does_not_fit_is_lowered(play, wire, message):
    def answer(body):
        if body.get("max_tokens", 0) > 15384:
            return error(400, message.format(cap=body["max_tokens"]))
        return DONE if wire == "chat" else anthropic("end_turn", TEXT)

    assert (await play(answer, wire=wire, model=CAP)).ending == Stop.FINISHED


async def test_a_reply_that_fills_the_context_is_not_sampled_again(play, vendor):
    done = await play(completion("model_context_window_exceeded", content="I will"), DONE, model=CAP)
    assert (done.ending, len(vendor.bodies)) == (Stop.CONTEXT, 1)


async def test_the_cap_is_fitted_to_the_served_context_and_the_served_model_is_used(play, vendor):
    vendor.serves(4096)
    await play(WORK, DONE, model={**CAP, "model_name": None})
    assert [body["model"] for body in vendor.bodies] == ["served"] * 2
    assert 3000 < vendor.bodies[1]["max_tokens"] < 4096 - 500


async def test_the_cap_goes_by_the_name_that_the_model_accepts(play, vendor):
    said = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    await play(error(400, said, code="unsupported_parameter"), WORK, DONE, model=CAP)
    caps = [(body.get("max_tokens"), body.get("max_completion_tokens")) for body in vendor.bodies]
    assert caps == [(20000, None), (None, 20000), (None, 20000)]


async def test_a_servers_own_cap_is_lifted_once_it_has_cut_a_reply_off(play, vendor):
    def ark(body):
        cap = body.get("max_completion_tokens", 4096)
        if cap > 32768:
            return error(400, f"max_completion_tokens: expected a value <= 32768, but got {cap} instead")
        return completion("length", content="Long") if cap < 5000 else DONE

    assert (await play(ark)).ending == Stop.FINISHED
    assert vendor.bodies[-1]["max_completion_tokens"] == 32768 and "max_tokens" not in vendor.bodies[-1]


async def test_a_sampling_key_that_the_model_refuses_is_left_out_and_named(play, vendor, caplog):
    refusal = error(400, "`temperature` and `top_p` cannot both be specified for this model.")
    done = await play(refusal, WORK, DONE, model={"temperature": 1, "top_p": 0.9})
    assert done.ending == Stop.FINISHED and caplog.text.count("refuses `top_p`") == 1
    assert [("top_p" in body, body["temperature"]) for body in vendor.bodies] == [(True, 1), (False, 1), (False, 1)]


@pytest.mark.parametrize(
    ("owner", "pages", "cause"),
    [
        ("vllm", {"/tokenize": {"count": 9}}, "template drops the tools"),
        ("sglang", {"/model_info": {"tool_call_parser": None}}, "--tool-call-parser"),
    ],
)
async def test_a_server_that_cannot_use_tools_is_found_before_the_first_request(play, vendor, owner, pages, cause):
    vendor.serves(4096, owner)
    vendor.pages |= pages
    done = await play(DONE)
    assert (done.ending, cause in done.said, vendor.bodies) == (Kind.MODEL_TOOLS, True, [])


@pytest.mark.parametrize("counts_tools", [False, True])
async def test_without_a_tokenizer_route_the_prompts_count_shows_dropped_tools(play, vendor, counts_tools):
    def answer(body):
        size = len(json.dumps(body["messages"])) // 4 + 9 * (counts_tools and "tools" in body)
        return completion(content="No.", usage={"prompt_tokens": size, "completion_tokens": 2})

    vendor.serves(4096)
    assert (await play(answer)).ending == (Stop.FINISHED if counts_tools else Kind.MODEL_TOOLS)


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ('<tool_call>\n{"name": "shell", "arguments": {"command": "ls"}}\n</tool_call>', Kind.MODEL_TOOLS),
        ("<tool_call>\n<function=shell>\n</function>\n</tool_call>", Kind.MODEL_TOOLS),
        ('<tool_call>\n{"name": "shell", "argum\n</tool_call>', Stop.FINISHED),
        ("I would run ls.", Stop.FINISHED),
    ],
)
async def test_a_call_that_comes_back_as_text_is_told_from_a_weak_model(play, vendor, text, ending):
    reply = completion(content=text, usage={"prompt_tokens": 1, "completion_tokens": 1})
    assert ((await play(reply)).ending, len(vendor.bodies)) == (ending, 1)
    assert (await play(WORK, reply)).ending == Stop.FINISHED  # the server has shown that it has a parser
