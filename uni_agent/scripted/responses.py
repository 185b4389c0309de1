"""The scripted model on the OpenAI Responses wire. Token counts are a quarter of the bytes."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

import orjson
from aiohttp import web

from uni_agent.scripted import chat
from uni_agent.scripted.anthropic import event_stream
from uni_agent.scripted.script import Request, Turn

ROUTE = "responses"
error = chat.error


def read(body: dict[str, Any], headers: Mapping[str, str]) -> Request:
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    opening = itertools.takewhile(lambda item: not _is_models(item), items)
    prompt = "\n".join(map(_text, [body.get("instructions"), *(item.get("content") for item in opening)]))
    turn = sum(models for models, _ in itertools.groupby(items, _is_models))
    return Request(prompt, turn, [tool.get("name", tool["type"]) for tool in body.get("tools") or ()], body, headers)


def _is_models(item: dict[str, Any]) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call", "custom_tool_call")


def _text(content: str | list[dict[str, Any]] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content or ())


def answer(request: Request, turn: Turn, prompt_tokens: int) -> web.Response:
    output = [{"id": f"item_{os.urandom(6).hex()}", "status": "completed", **item} for item in _output(request, turn)]
    tokens = len(orjson.dumps(output)) // 4 or 1
    reason = turn.ending or ("max_output_tokens" if turn.cut_off else None)
    response = {
        "id": f"resp_{os.urandom(6).hex()}",
        "object": "response",
        "created_at": int(time.time()),
        "model": "scripted",
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "output": output,
        "usage": {"input_tokens": prompt_tokens, "output_tokens": tokens, "total_tokens": prompt_tokens + tokens},
    }
    if request.body.get("stream"):
        return event_stream({**event, "sequence_number": number} for number, event in enumerate(_events(response)))
    return web.Response(body=orjson.dumps(response), content_type="application/json")


def _output(request: Request, turn: Turn) -> Iterator[dict[str, Any]]:
    if turn.reasoning:
        yield {"type": "reasoning", "summary": [{"type": "summary_text", "text": turn.reasoning}]}
    if turn.content:
        part = {"type": "output_text", "text": turn.content, "annotations": []}
        yield {"type": "message", "role": "assistant", "content": [part]}
    for call in turn.calls_for(request):
        text = call.arguments if isinstance(call.arguments, str) else orjson.dumps(call.arguments).decode()
        yield {"type": "function_call", "call_id": f"call_{os.urandom(6).hex()}", "name": call.name, "arguments": text}


def _events(response: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield {"type": "response.created", "response": {**response, "status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}
