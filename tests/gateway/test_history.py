"""A long request that only adds messages to the last one is not read whole, and that changes no result."""

import json
from unittest import mock

import pytest

from tests.gateway.rig import LS, SCHEMA, TOOLS, rig, user
from tests.support.engine import assert_exact
from uni_agent.gateway import history

LONG = 'a "messages": [ ], "tools": word\n' * 1200


def spy():
    return mock.patch.object(history, "read_object", wraps=history.read_object)


def read_whole(reads):
    return [len(call.args[0]) > len(LONG) for call in reads.call_args_list]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("messages_last", [False, True])
async def test_only_the_new_messages_of_a_chat_are_parsed(indent, messages_last):
    messages = [user(LONG)]
    body = {"tools": TOOLS, "messages": messages} if messages_last else {"messages": messages, "tools": TOOLS}
    async with rig([LS, "Done.", LS, "Done."]) as r:
        with spy() as reads:
            for _ in range(4):
                reply = (await r.call("chat/completions", data=json.dumps(body, indent=indent)))["choices"][0][
                    "message"
                ]
                result = {"role": "tool", "tool_call_id": reply.get("tool_calls", [{}])[0].get("id"), "content": "ok"}
                messages += [reply, result if reply.get("tool_calls") else user("Again.")]
        assert read_whole(reads) == [True, False, False, False]
        assert_exact(*r.finalize(), r.engine.records)


async def test_only_the_new_items_of_a_response_are_parsed():
    items, tools = [user(LONG)], [{"type": "function", "name": "bash", "parameters": SCHEMA}]
    async with rig(lambda prompt: f"So.{LS}") as r:
        with spy() as reads:
            for _ in range(3):
                output = (await r.call("responses", {"instructions": "Be good.", "input": items, "tools": tools}))[
                    "output"
                ]
                items += [*output, {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "ok"}]
        assert read_whole(reads) == [True, False, False]
        assert_exact(*r.finalize(), r.engine.records)


@pytest.mark.parametrize("change", ["an earlier message", "the tools", "the reply", "no reply"])
async def test_a_change_of_the_same_length_still_starts_another_trajectory(change):
    async with rig(lambda prompt: "Hi.") as r:
        reply = await r.chat(user(LONG))
        text = json.dumps({"messages": [user(LONG), *[reply][: change != "no reply"], user("On.")], "tools": TOOLS})
        old = {"an earlier message": "word", "the tools": "Run ", "the reply": '"Hi.'}.get(change, "none")
        await r.call("chat/completions", data=text.replace(old, old[0] + "xyz", 1))
        assert [each["num_turns"] for each in r.finalize()] == [1, 1]
        assert r.text(r.engine.records[1].prompt).count("word") >= 1199


async def test_what_is_added_must_be_valid_messages():
    async with rig(lambda prompt: "Hi.") as r:
        reply = json.dumps(await r.chat(user(LONG)))
        text = json.dumps({"messages": [user(LONG)], "tools": TOOLS})
        for added in (",", f",{reply},7", f",{reply},{{"):
            await r.call("chat/completions", data=text.replace('}], "tools"', f'}}{added}], "tools"'), status=400)
