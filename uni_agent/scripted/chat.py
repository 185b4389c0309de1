"""The scripted model on the OpenAI Chat Completions wire. Token counts are a quarter of the bytes."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Mapping
from typing import Any

import orjson
from aiohttp import web

from uni_agent.results.atif import text_of
from uni_agent.scripted.script import Request, Turn

ROUTE = "chat/completions"


def read(body: dict[str, Any], headers: Mapping[str, str]) -> Request:
    messages = body["messages"]
    opening = itertools.takewhile(lambda message: message["role"] != "assistant", messages)
    prompt = "\n".join(text_of(message.get("content")) for message in opening)
    turn = sum(message["role"] == "assistant" for message in messages)
    return Request(prompt, turn, [tool["function"]["name"] for tool in body.get("tools") or ()], body, headers)


def error(status: int, message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "scripted_error", "code": status}}


def answer(request: Request, turn: Turn, prompt_tokens: int) -> web.Response:
    message: dict[str, Any] = {"role": "assistant", "content": turn.content}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    for call in turn.calls_for(request):
        arguments = call.arguments if isinstance(call.arguments, str) else orjson.dumps(call.arguments).decode()
        function = {"name": call.name, "arguments": arguments}
        wire = {"id": f"call_{os.urandom(6).hex()}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(wire)
    reason = turn.ending or ("length" if turn.cut_off else "tool_calls" if "tool_calls" in message else "stop")
    tokens = len(orjson.dumps(message)) // 4
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens}
    head = {"id": f"chatcmpl-{os.urandom(6).hex()}", "created": int(time.time()), "model": "scripted", "usage": usage}
    if not request.body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": reason}
        whole = {**head, "object": "chat.completion", "choices": [choice]}
        return web.Response(body=orjson.dumps(whole), content_type="application/json")
    for index, wire in enumerate(message.get("tool_calls", ())):
        wire["index"] = index
    chunk = {
        **head,
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": message, "finish_reason": reason}],
    }
    return web.Response(body=b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps(chunk), content_type="text/event-stream")
