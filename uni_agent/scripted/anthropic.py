"""The scripted model on the Anthropic Messages wire. Token counts are a quarter of the bytes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import orjson
from aiohttp import web

from uni_agent import sse
from uni_agent.results.atif import text_of
from uni_agent.scripted.script import Call, Request, Turn

ROUTE = "messages"
ERRORS = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit", 529: "overloaded"}


def read(body: dict[str, Any], headers: Mapping[str, str]) -> Request:
    messages = body["messages"]
    opening = itertools.takewhile(lambda message: message["role"] != "assistant", messages)
    prompt = "\n".join(map(text_of, [body.get("system"), *(message["content"] for message in opening)]))
    turn = sum(message["role"] == "assistant" for message in messages)
    return Request(prompt, turn, [tool["name"] for tool in body.get("tools") or ()], body, headers)


def error(status: int, message: str) -> dict[str, Any]:
    kind = ERRORS.get(status, "api" if status >= 500 else "invalid_request")
    return {"type": "error", "error": {"type": f"{kind}_error", "message": message}}


def answer(request: Request, turn: Turn, prompt_tokens: int) -> web.Response:
    calls = turn.calls_for(request)
    blocks: list[dict[str, Any]] = []
    blocks += [{"type": "thinking", "thinking": turn.reasoning, "signature": "scripted"}] if turn.reasoning else []
    blocks += [{"type": "text", "text": turn.content}] if turn.content else []
    blocks += map(_tool_use, calls)
    message = {
        "id": f"msg_{os.urandom(6).hex()}",
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": blocks,
        "stop_reason": turn.ending or ("max_tokens" if turn.cut_off else "tool_use" if calls else "end_turn"),
        "stop_sequence": None,
        "usage": {"input_tokens": prompt_tokens, "output_tokens": len(orjson.dumps(blocks)) // 4 or 1},
    }
    if request.body.get("stream"):
        return event_stream(_events(message))
    return web.Response(body=orjson.dumps(message), content_type="application/json")


def event_stream(events: Iterable[dict[str, Any]]) -> web.Response:
    return web.Response(body=b"".join(map(sse.event, events)), content_type="text/event-stream")


def _tool_use(call: Call) -> dict[str, Any]:
    return {"type": "tool_use", "id": f"toolu_{os.urandom(6).hex()}", "name": call.name, "input": call.arguments}


def _events(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """As on the real wire, only the last but one has the count of output tokens."""
    usage = message["usage"]
    start: dict[str, Any] = {**message, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    for index, block in enumerate(message["content"]):
        empty, deltas = _in_parts(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": usage["output_tokens"]}}
    yield {"type": "message_stop"}


def _in_parts(block: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "thinking":
        fields = ("thinking", "signature")
        return dict.fromkeys(fields, ""), [{"type": f"{name}_delta", name: block[name]} for name in fields]
    text = block["input"] if isinstance(block["input"], str) else orjson.dumps(block["input"]).decode()
    return {"input": {}}, [{"type": "input_json_delta", "partial_json": text}]
