"""What ReAct sends: reasoning state, cache marks, keys and headers, on each wire format."""

import html
import json
from urllib.parse import quote

import pytest

from tests.model.conftest import DONE, KEY, WORK, call, completion, delta, error
from tests.model.test_replies import FUNCTION, SAID, TEXT, USE, anthropic, responses
from tests.support.runs import Workspace, command_row, replay
from uni_agent import BadInput, run
from uni_agent.cli.drive import resume_command
from uni_agent.results.record import Stop
from uni_agent.scripted import ScriptedModel, Turn

SIGNED = call(extra_content={"google": {"thought_signature": "abc"}})
THINKING = {"type": "thinking", "thinking": "Let me see.", "signature": "sig"}


@pytest.mark.parametrize(
    "state",
    [
        {"reasoning_content": ""},
        {"reasoning_content": "In short.", "encrypted_content": "xyz"},
        {"thinking_blocks": [THINKING]},
        {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "xyz", "index": 0}]},
        {"a_new_vendors_key": {"state": 1}},
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_reply_goes_back_with_the_keys_that_it_came_with(play, vendor, state, streamed):
    whole = completion("tool_calls", tool_calls=[SIGNED], **state)
    events = [delta(role="assistant", content=None, **state), delta("tool_calls", tool_calls=[{"index": 0, **SIGNED}])]
    await play(events if streamed else whole, DONE)
    assert vendor.bodies[1]["messages"][1] == whole["choices"][0]["message"]


async def test_streamed_pieces_are_put_together(play, vendor):
    pieces = [{"type": "thinking", "thinking": text, "signature": ""} for text in ("Let me", " see.")]
    pieces.append({"type": "thinking", "thinking": "", "signature": "sig"})
    first, second = call('{"command": "tou'), {**call("touch two"), "id": "c2"}
    first["function"]["arguments"] = '{"command": "tou'
    events = [delta(thinking_blocks=[piece], content="a") for piece in pieces]
    events += [
        delta(tool_calls=[{"index": 0, **part}]) for part in (first, {"function": {"arguments": 'ch one"}'}}, second)
    ]
    done = await play([*events, delta("tool_calls")], DONE)
    message = vendor.bodies[1]["messages"][1]
    assert (done.files, message["content"], message["thinking_blocks"]) == (["one", "two"], "aaa", [THINKING])


async def test_on_anthropics_wire_thinking_goes_back_and_the_prompt_is_cached(play, vendor):
    uses = [{"type": "tool_use", "id": name, "name": "shell", "input": {"command": "true"}} for name in "ab"]
    blocks = [THINKING, {"type": "redacted_thinking", "data": "xyz"}, *uses]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    done = await play(anthropic("tool_use", *blocks), anthropic("end_turn", TEXT), wire="messages", messages=messages)
    body, headers = vendor.bodies[1], vendor.requests[1].headers
    _, reply, results = body["messages"]
    assert reply == {"role": "assistant", "content": blocks} and body["max_tokens"] and body["tools"][0]["input_schema"]
    assert [("cache_control" in each, each["tool_use_id"]) for each in results["content"]] == [
        (False, "a"),
        (True, "b"),
    ]
    assert json.dumps(body).count("cache_control") == 2 and body["system"][0]["text"] == "Be brief."
    assert (headers["x-api-key"], "anthropic-version" in headers) == (KEY, True)
    assert [each["role"] for each in done.result.messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
    ]


async def test_on_the_responses_wire_items_go_back_as_their_events_gave_them(play, vendor):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "xyz"}
    function = {"type": "function_call", "call_id": "c1", "name": "shell", "arguments": '{"command": "touch done"}'}
    events = [{"type": "response.output_item.done", "item": item} for item in (reasoning, function)]
    closing = responses("completed", {**reasoning, "encrypted_content": None}, function)
    events.append({"type": "response.completed", "response": closing})
    done = await play(events, responses("completed", SAID), wire="responses", model={"max_tokens_per_turn": 99})
    body = vendor.bodies[1]
    assert (done.files, body["input"][1:3], body["input"][3]["call_id"]) == (["done"], [reasoning, function], "c1")
    assert (body["max_output_tokens"], body["store"], body["tools"][1]["name"]) == (99, False, "shell")


@pytest.mark.parametrize("wire", ["chat", "messages", "responses"])
def test_react_resolves_a_task_on_each_wire(tmp_path, wire):
    space = Workspace(tmp_path, config={"name": "command", "agent": {"wire": wire}})
    with ScriptedModel(replay(Turn(content="Hi.", reasoning="Hm.", shell="true"), "touch done")) as model:
        result = run(space.data, space.config, base_url=model.base_url, log_dir="")
    assert (result["scores"], result["rollouts"][0]["steps"]) == ([1], 3)


async def test_azure_gets_its_key_header_and_keeps_its_query(play, vendor):
    url = vendor.url.removesuffix("/v1") + "/openai/deployments/mine?api-version=2025-01-01"
    assert (await play(WORK, DONE, model={"base_url": url})).ending == Stop.FINISHED
    assert {(each.path_qs, each.headers["api-key"]) for each in vendor.requests} == {
        ("/openai/deployments/mine/chat/completions?api-version=2025-01-01", KEY)
    }


async def test_a_header_replaces_ours_and_its_value_is_a_secret(play, vendor, monkeypatch):
    monkeypatch.setenv("TEAM_TOKEN", "team-secret-1")
    done = await play(error(403, "bad team-secret-1"), model={"headers": {"authorization": "Basic ${TEAM_TOKEN}"}})
    assert vendor.requests[0].headers.getall("Authorization") == ["Basic team-secret-1"]
    assert "bad [key]" in done.said


def test_headers_reach_no_file_and_no_url_that_a_row_chose(tmp_path):
    seen = {}

    def policy(request):
        seen[request.prompt] = request.headers.get("X-Team")
        return Turn(content=f"You sent {seen[request.prompt]}.")

    with ScriptedModel(policy) as ours, ScriptedModel(policy) as theirs:
        rows = [command_row("a"), command_row("b", task={"agent": {"model": {"base_url": theirs.base_url}}})]
        model = {"base_url": ours.base_url, "headers": {"X-Team": "team-secret-1"}}
        space = Workspace(tmp_path, rows, {"name": "command", "agent": {"model": model}})
        result = run(space.data, space.config, log_dir=space.log_dir)
    assert seen == {"Task a.": "team-secret-1", "Task b.": None}
    stored = b"".join(path.read_bytes() for path in space.log_dir.rglob("*") if path.is_file())
    assert b"team-secret-1" not in stored + json.dumps(result).encode()


@pytest.mark.parametrize(
    ("headers", "in_row", "said"),
    [
        ({"X-Team": "1"}, True, "agent.model.headers: a row may not"),
        ({"X-Team": "${NOT_SET_ANYWHERE}"}, False, "NOT_SET_ANYWHERE is not set"),
        ({"X Team": "1"}, False, "name of header 1 is not valid"),
        ({"X-Team": "a\nb"}, False, "no HTTP header can carry"),
    ],
)
def test_bad_headers_are_refused(tmp_path, headers, in_row, said):
    agent = {"agent": {"model": {"headers": headers}}}
    space = Workspace(tmp_path, [command_row("a", task=agent if in_row else {})], {"name": "command", **agent})
    with ScriptedModel(replay()) as model, pytest.raises(BadInput, match=said):
        run(space.data, space.config, base_url=model.base_url, log_dir="")


async def test_a_garbled_tool_name_does_not_go_back(play, vendor):
    await play(completion(tool_calls=[call("{}", name="shell <|channel|>")]), DONE)
    _, reply, result = vendor.bodies[1]["messages"]
    assert reply["tool_calls"][0]["function"]["name"] == "invalid_name" and "shell <|channel|>" in result["content"]


@pytest.mark.parametrize("wire", ["messages", "responses"])
async def test_an_empty_tool_name_does_not_go_back(play, vendor, wire):
    replies = {
        "messages": (anthropic("tool_use", USE | {"name": ""}), anthropic("end_turn", TEXT)),
        "responses": (responses("completed", FUNCTION | {"name": ""}), responses("completed", SAID)),
    }
    assert (await play(*replies[wire], wire=wire)).ending == Stop.FINISHED
    assert '"name": ""' not in json.dumps(vendor.bodies[1])


ODD_KEY = "sk-first/second+third&fourth="


@pytest.mark.parametrize(
    "reply",
    [
        (401, json.dumps({"error": ODD_KEY}).replace("/", "\\/").replace("&", "\\u0026")),
        (403, f"<a href='/login?key={quote(ODD_KEY, safe='')}'>{html.escape(ODD_KEY)}</a>"),
        (404, "Cannot POST /v1/chat/completions?api-version=2024-10-21&sig=in-the-query"),
        "x" * 280 + ODD_KEY,
    ],
)
async def test_a_key_that_a_server_quotes_is_hidden_however_it_is_written(play, vendor, tmp_path, reply):
    url = f"{vendor.url}?api-version=2024-10-21&sig=in-the-query"
    done = await play(reply, reply, reply, DONE, model={"api_key": ODD_KEY, "base_url": url})
    shown = done.said + (tmp_path / "log/task.log").read_text()
    assert "[key]" in shown and not any(part in shown for part in ("first", "fourth", "in-the-query", "version=[key]"))


@pytest.mark.parametrize("flag", ["--base-url ", "--base-url=", "--set agent.model.base_url="])
def test_the_printed_resume_command_hides_the_keys_in_a_url(flag):
    words = f"run {flag}https://me:secret-1@host/v1?api-version=2&key=secret-2".split()
    assert "https://...@host/v1?api-version=2&key=...'" in resume_command(words, "--run-id", "r", "logs")


def test_the_printed_resume_command_hides_a_header():
    command = resume_command(["run", "--set", "agent.model.headers.X-Team=team-secret-1"], "--run-id", "r", "logs")
    assert "X-Team=..." in command and "team-secret-1" not in command
