"""The official SDKs, streamed and not, on each template: a call, its result, an answer, and one more question."""

import json

import pytest

from tests.gateway.rig import SCHEMA, TOOLS, rig, user
from tests.support import qwen
from tests.support.engine import assert_exact

pytestmark = pytest.mark.slow
ARGUMENTS = {"command": "    echo 'héllo 🌍'\n", "timeout": 5}


async def chat(grant, stream):
    import openai

    messages = [{"role": "system", "content": "Be brief."}, user("Go.")]
    async with openai.AsyncOpenAI(base_url=grant.base_url, api_key=grant.api_key, max_retries=0) as client:
        for _ in range(3):
            request = {"model": "m", "messages": messages, "tools": TOOLS}
            if stream:
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                options = {"stream": True, "stream_options": {"include_usage": True}}
                async for chunk in await client.chat.completions.create(**request, **options):
                    state.handle_chunk(chunk)
                answer = state.get_final_completion()
            else:
                answer = await client.chat.completions.create(**request)
            message = answer.choices[0].message
            calls = message.tool_calls or []
            assert answer.choices[0].finish_reason == ("tool_calls" if calls else "stop")
            messages += [message.model_dump(exclude_none=True)]
            messages += [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in calls] or [user("More.")]
            said = getattr(message, "reasoning_content", ""), message.content
            usage = answer.usage.prompt_tokens, answer.usage.completion_tokens
            yield *said, [json.loads(call.function.arguments) for call in calls], usage


async def messages(grant, stream):
    import anthropic

    history, tools = [user("Go.")], [{"name": "bash", "description": "Run it.", "input_schema": SCHEMA}]
    root = grant.base_url.removesuffix("/v1")
    async with anthropic.AsyncAnthropic(base_url=root, api_key=grant.api_key, max_retries=0) as client:
        for _ in range(3):
            request = {"model": "m", "system": "Be brief.", "messages": history, "tools": tools}
            counted = await client.messages.count_tokens(**request)
            if stream:
                async with client.messages.stream(**request, max_tokens=999) as events:
                    answer = await events.get_final_message()
            else:
                answer = await client.messages.create(**request, max_tokens=999)
            calls = [block for block in answer.content if block.type == "tool_use"]
            assert answer.stop_reason == ("tool_use" if calls else "end_turn")
            assert counted.input_tokens == answer.usage.input_tokens
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
            history += [{"role": "assistant", "content": answer.content}, user(results or "More.")]
            said = ["".join(getattr(block, key, "") for block in answer.content) for key in ("thinking", "text")]
            yield *said, [call.input for call in calls], (answer.usage.input_tokens, answer.usage.output_tokens)


async def responses(grant, stream):
    import openai

    items, tools = [user("Go.")], [{"type": "function", **TOOLS[0]["function"]}]
    async with openai.AsyncOpenAI(base_url=grant.base_url, api_key=grant.api_key, max_retries=0) as client:
        for _ in range(3):
            request = {"model": "m", "instructions": "Be brief.", "input": items, "tools": tools}
            if stream:
                async with client.responses.stream(**request) as events:
                    answer = await events.get_final_response()
            else:
                answer = await client.responses.create(**request)
                type(answer).model_validate(answer.to_dict())
            assert answer.status == "completed"
            calls = [item for item in answer.output if item.type == "function_call"]
            results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
            items += [*answer.output, *(results or [user("More.")])]
            thought = "".join(item.content[0].text for item in answer.output if item.type == "reasoning")
            usage = answer.usage.input_tokens, answer.usage.output_tokens
            yield thought, answer.output_text, [json.loads(call.arguments) for call in calls], usage


@pytest.mark.parametrize("name", qwen.PARSERS)
@pytest.mark.parametrize("client", [chat, messages, responses])
@pytest.mark.parametrize(("stream", "engine"), [(False, "vllm"), (True, "vllm"), (False, "sglang"), (True, "sglang")])
async def test_an_sdk_leaves_one_exact_trajectory(name, client, stream, engine):
    call = qwen.call_text(name, "bash", **ARGUMENTS)
    texts = [f"Looking.\n\n{call}\n{call}", "Done: 日本語 🌍.", "Bye."]
    async with rig([qwen.think_text(name, "Hm.") + text for text in texts], name, engine=engine) as r:
        turns = [turn async for turn in client(r.grant, stream)]
        (trajectory,) = r.finalize()
    thought, records = "" if name == "qwen3_coder" else "Hm.", r.engine.records
    expected = [(thought, "Looking.", [ARGUMENTS] * 2), (thought, texts[1], []), (thought, "Bye.", [])]
    assert [turn[:3] for turn in turns] == expected
    assert [turn[3] for turn in turns] == [(len(record.prompt), len(record.sampled)) for record in records]
    assert_exact(trajectory, records)
    assert records[0].sampled != r.engine.tokenizer.encode(r.text(records[0].sampled)).ids
