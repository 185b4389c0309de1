"""Anthropic's Messages."""

from __future__ import annotations

import re
from typing import Any

import orjson

from uni_agent import jsontext
from uni_agent.model.dialects import base
from uni_agent.model.dialects.base import Call, Dialect, Ending, Json, Reply, Stream
from uni_agent.usage import Usage

SYSTEM = ("system", "developer")
CACHE = {"cache_control": {"type": "ephemeral"}}
PROMPT_PARTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class MessagesDialect(Dialect):
    route = "messages"
    cap_keys = ("max_tokens",)
    default_cap = 32_000

    def stream(self) -> Stream:
        return MessagesStream()

    def read(self, body: Json) -> Reply:
        blocks = body["content"]
        calls = [Call.parse(str(each["id"]), each["name"], each["input"]) for each in blocks if _is_call(each)]
        text, reasoning = _said(blocks)
        message = base.chat_reply(text, reasoning, [base.chat_call(each.id, each.name, each.text) for each in calls])
        reason = str(body["stop_reason"]) if body.get("stop_reason") else None
        return Reply(body, reason, text, reasoning, calls, message, usage_of(body.get("usage") or {}))

    def cut_off(self, body: Json) -> Json:
        return body | {"content": [each for each in body["content"] if not _is_call(each)], "stop_reason": "max_tokens"}

    def events(self, body: Json) -> list[Json]:
        events: list[Json] = [{"type": "message_start", "message": body | {"content": [], "stop_reason": None}}]
        for index, block in enumerate(body["content"]):
            events += [each | {"index": index} for each in _block_events(block)]
        ending = {"delta": {"stop_reason": body.get("stop_reason")}, "usage": body.get("usage") or {}}
        return [*events, {"type": "message_delta", **ending}, {"type": "message_stop"}]

    def whole(self, reply: Reply) -> Json:
        calls, blocks = iter(reply.calls), reply.body["content"]
        blocks = [each | {"input": next(calls).arguments} if _is_call(each) else each for each in blocks]
        return reply.body | {"content": blocks}

    def conversation(self, request: Json) -> tuple[list[Json], list[Json]]:
        messages = [{"role": "system", "content": base.text_in(request["system"])}] if request.get("system") else []
        for message in request["messages"]:
            messages += _chat_messages(message["role"], base.parts_of(message["content"]))
        tools = [
            base.chat_tool(tool["name"], tool.get("description"), tool["input_schema"])
            for tool in request.get("tools") or ()
            if "input_schema" in tool  # the others run on Anthropic's servers
        ]
        return messages, tools

    def settings(self, system: list[Json], tools: list[Json]) -> Json:
        """The system prompt has a cache mark of its own, since all rollouts of a run share it."""
        settings: Json = {}
        if text := "\n\n".join(base.text_in(message.get("content")) for message in system):
            settings["system"] = [{"type": "text", "text": text, **CACHE}]
        for function in (tool["function"] for tool in tools):
            schema = {"name": function["name"], "description": function["description"]}
            settings.setdefault("tools", []).append(schema | {"input_schema": function["parameters"]})
        return settings

    def items(self, messages: list[Json]) -> list[Json]:
        items: list[Json] = []
        for message in messages:
            role = "assistant" if message["role"] == "assistant" else "user"
            if message["role"] in SYSTEM or not (blocks := _blocks(message)):
                continue
            if items and items[-1]["role"] == role:  # the results of one turn's calls must be in one message
                items[-1]["content"] += blocks
            else:
                items.append({"role": role, "content": blocks})
        return items

    def echo(self, reply: Reply) -> list[Json]:
        """The API refuses an empty text, an empty message, and thinking that was cut off before its signature."""
        calls, blocks = iter(reply.calls), []
        for block in reply.body["content"]:
            unsigned = block["type"] == "thinking" and not block.get("signature") and reply.ending is Ending.CUT_OFF
            if _is_call(block):
                call = next(calls)
                blocks.append(block | {"name": call.name, "input": orjson.Fragment(call.text)})
            elif not unsigned and (block["type"] != "text" or base.text_in([block]).strip()):
                blocks.append(block)
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def cached(self, item: Json) -> Json:
        return item | {"content": [*item["content"][:-1], item["content"][-1] | CACHE]}


def usage_of(usage: Json) -> Usage:
    prompt = sum(base.count(usage.get(part)) for part in PROMPT_PARTS)
    cached, output = base.count(usage.get("cache_read_input_tokens")), base.count(usage.get("output_tokens"))
    return Usage(prompt, cached, output, base.amount(usage.get("cost")))


def block_of(part: Json) -> Json:
    """A part of a chat message's content, as a block."""
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            inline = re.fullmatch(r"data:([^;]+);base64,(.*)", url, re.DOTALL)
            source = {"type": "base64", "media_type": inline[1], "data": inline[2]} if inline else None
            return {"type": "image", "source": source or {"type": "url", "url": url}}
    return part


def _is_call(block: Json) -> bool:
    return bool(block["type"] == "tool_use")


def _block_events(block: Json) -> list[Json]:
    texts = [key for key in ("text", "thinking", "signature") if isinstance(block.get(key), str)]
    start = block | dict.fromkeys(texts, "")
    deltas = [{"type": f"{key}_delta", key: block[key]} for key in texts]
    if _is_call(block):
        start["input"] = {}
        deltas.append({"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()})
    pieces = [{"type": "content_block_delta", "delta": delta} for delta in deltas]
    return [{"type": "content_block_start", "content_block": start}, *pieces, {"type": "content_block_stop"}]


def _said(blocks: list[Json]) -> tuple[str, str]:
    return base.text_in(blocks), "\n".join(each["thinking"] for each in blocks if each["type"] == "thinking")


def _blocks(message: Json) -> list[Json]:
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": message["content"]}]
    blocks = [block_of(part) for part in base.parts_of(message.get("content")) if part.get("text") != ""]
    for sent in message.get("tool_calls") or ():
        call = Call.parse(sent.get("id"), sent["function"]["name"], sent["function"].get("arguments"))
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
    return blocks


def _chat_messages(role: str, blocks: list[Json]) -> list[Json]:
    if role == "assistant":
        calls = [
            base.chat_call(each["id"], each["name"], orjson.dumps(each["input"]).decode())
            for each in blocks
            if _is_call(each)
        ]
        return [base.chat_reply(*_said(blocks), calls)]
    messages = [
        {"role": "tool", "tool_call_id": each["tool_use_id"], "content": _chat_content(each.get("content"))}
        for each in blocks
        if each["type"] == "tool_result"
    ]
    rest = [each for each in blocks if each["type"] != "tool_result"]
    return messages + ([{"role": role, "content": _chat_content(rest)}] if rest else [])


def _chat_content(content: Any) -> str | list[Json]:
    return base.chat_content([_chat_part(block) for block in base.parts_of(content)])


def _chat_part(block: Json) -> Json:
    match block:
        case {"type": "image", "source": {"data": data, "media_type": kind}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
        case {"type": "image", "source": {"url": url}}:
            return {"type": "image_url", "image_url": {"url": url}}
    return {key: value for key, value in block.items() if key != "cache_control"}


class MessagesStream(Stream):
    def __init__(self) -> None:
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._first_call: int | None = None

    def feed(self, event: Json) -> bool:
        match event:
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                for key, value in delta.items():
                    if key != "type" and isinstance(value, str):
                        base.extend(self._blocks[index], key, value)
                return any(value for key, value in delta.items() if key != "type")
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._blocks[index] = dict(block)
                if _is_call(block) and self._first_call is None:
                    self._first_call, self.closing = index, True
            case {"type": "message_start", "message": message}:
                self._message, self._usage = {**message, "stop_reason": None}, dict(message.get("usage") or {})
            case {"type": "message_delta", "delta": delta}:
                reason = base.prevailing(self._message.get("stop_reason"), delta.get("stop_reason"))
                self._message |= {key: value for key, value in delta.items() if value} | {"stop_reason": reason}
                self._usage |= {key: value for key, value in (event.get("usage") or {}).items() if value is not None}
                self.closing = True
            case {"type": "message_stop"}:
                self.complete = self.closing = True
        return False

    def body(self) -> Json:
        blocks = base.joined(list(self._blocks.values()))
        for block in blocks:
            if text := block.pop("partial_json", None):
                block["input"] = text if _is_call(block) else jsontext.loads_or_none(text)
        return self._message | {"content": blocks, "usage": self._usage}

    def cut_off(self, events: list[Json]) -> list[Json]:
        kept = [each for each in events if self._first_call is None or each.get("index", -1) < self._first_call]
        ending = {"stop_reason": "max_tokens"}
        return [each | {"delta": each["delta"] | ending} if each["type"] == "message_delta" else each for each in kept]
