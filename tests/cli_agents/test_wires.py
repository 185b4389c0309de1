"""The makers' SDKs read the scripted model's replies."""

import pytest

from tests.support.runs import replay
from uni_agent.scripted import ScriptedModel, Turn

pytestmark = pytest.mark.slow
POLICY = replay(Turn(content="Hi.", reasoning="Hmm.", shell="ls"))


def test_messages():
    import anthropic

    ask = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Go."}]}
    with (
        ScriptedModel(POLICY) as model,
        anthropic.Anthropic(base_url=model.base_url.removesuffix("/v1"), api_key="k") as client,
        client.messages.stream(**ask) as stream,
    ):
        replies = [stream.get_final_message(), client.messages.create(**ask)]
    for reply in replies:
        thinking, text, call = reply.content
        assert (thinking.thinking, text.text, call.input) == ("Hmm.", "Hi.", {"command": "ls"})
        assert (reply.stop_reason, reply.usage.output_tokens > 1) == ("tool_use", True)


def test_responses():
    import openai

    with (
        ScriptedModel(POLICY) as model,
        openai.OpenAI(base_url=model.base_url, api_key="k") as client,
        client.responses.stream(model="m", input="Go.") as stream,
    ):
        replies = [stream.get_final_response(), client.responses.create(model="m", input="Go.")]
    for reply in replies:
        assert (reply.output_text, reply.output[-1].arguments) == ("Hi.", '{"command":"ls"}')
