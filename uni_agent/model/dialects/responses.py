"""OpenAI's Responses, without stored state: each request holds its whole conversation."""

from __future__ import annotations

from typing import Any

import orjson

from uni_agent.model.dialects import base
from uni_agent.model.dialects.base import Call, Dialect, Ending, Json, Reply, Stream
from uni_agent.usage import Usage

ENDS = ("response.completed", "response.incomplete", "response.failed")
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
CUT_OFF = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
LOST_CALL = {"status": "incomplete", "incomplete_details": {"reason": "malformed_function_call"}}
NOTE = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": base.CUT_OFF_NOTE}]}


class ResponsesDialect(Dialect):
    route = "responses"
    history_key = "input"
    cap_keys = ("max_output_tokens",)

    def stream(self) -> Stream:
        return ResponsesStream()

    def read(self, body: Json) -> Reply:
        items, usage = body["output"], body.get("usage") or {}
        calls = [Call.parse(*_call(item)) for item in items if "call_id" in item]
        parts = [part for item in items if item["type"] == "message" for part in base.parts_of(item["content"])]
        refusal = "\n".join(part["refusal"] for part in parts if part.get("refusal"))
        text = base.text_in(parts) or refusal
        reasoning = "\n".join(filter(None, (_reasoning(item) for item in items if item["type"] == "reasoning")))
        message = base.chat_reply(text, reasoning, [base.chat_call(each.id, each.name, each.text) for each in calls])
        reason = (body.get("incomplete_details") or {}).get("reason") or body.get("status")
        if reason == "completed" and any(item.get("status") == "incomplete" for item in items):
            reason = "max_output_tokens"
        cached = base.count((usage.get("input_tokens_details") or {}).get("cached_tokens"))
        prompt, output = base.count(usage.get("input_tokens")), base.count(usage.get("output_tokens"))
        used = Usage(prompt, cached, output, base.amount(usage.get("cost")))
        return Reply(body, str(reason) if reason else None, text, reasoning, calls, message, used, bool(refusal))

    def error(self, body: Json) -> Any:
        return super().error(body) or (body.get("response") or {}).get("error")

    def cut_off(self, body: Json) -> Json:
        return _cut_off(body)

    def events(self, body: Json) -> list[Json]:
        items = [
            {"type": f"response.output_item.{stage}", "output_index": index, "item": item}
            for index, item in enumerate(body["output"])
            for stage in ("added", "done")
        ]
        start = {"type": "response.created", "response": body | {"status": "in_progress", "output": []}}
        return [start, *items, {"type": "response.completed", "response": body}]

    def conversation(self, request: Json) -> tuple[list[Json], list[Json]]:
        messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
        items, tools = request["input"], list(request.get("tools") or ())
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            tools += item.get("tools") or ()
            _add_to_chat(messages, item)
        return messages, _chat_tools(tools)

    def settings(self, system: list[Json], tools: list[Json]) -> Json:
        flat = [{"type": "function", **tool["function"], "strict": False} for tool in tools]
        return {"store": False, "include": ["reasoning.encrypted_content"]} | ({"tools": flat} if flat else {})

    def items(self, messages: list[Json]) -> list[Json]:
        items: list[Json] = []
        for message in messages:
            role, content = message["role"], message.get("content")
            if role == "tool":
                output = base.text_in(content)
                items.append({"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": output})
            elif content:
                plain = isinstance(content, str) or role == "assistant"
                items.append({"role": role, "content": base.text_in(content) if plain else list(map(_part, content))})
            for call in message.get("tool_calls") or ():
                items.append({"type": "function_call", "call_id": call.get("id"), **call["function"]})
        return items

    def echo(self, reply: Reply) -> list[Json]:
        """The API refuses reasoning that no other item follows, which is what a cut-off can leave."""
        calls, items = iter(reply.calls), []
        for item in reply.body["output"]:
            call = next(calls) if "call_id" in item else None
            if call and "arguments" in item:
                item = item | {"name": item.get("name") or call.name, "arguments": call.text}
            items.append(item)
        while items and reply.ending is not Ending.GOOD and items[-1]["type"] == "reasoning":
            items.pop()
        return items


def with_note_for_codex(events: list[Json]) -> list[Json]:
    """Codex ends its work at a cut-off. It goes on if the turn is said not to have ended, and it keeps each finished
    item in its history, so the note reaches the model."""
    *before, last = events
    response = last["response"] | {"status": "completed", "incomplete_details": None, "end_turn": False}
    note = {"type": "response.output_item.done", "output_index": len(response["output"]), "item": NOTE}
    return [*before, note, last | {"type": "response.completed", "response": response}]


def _cut_off(body: Json) -> Json:
    return body | CUT_OFF | {"output": [item for item in body.get("output") or () if "call_id" not in item]}


def _flat(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _call(item: Json) -> tuple[str, str, str]:
    free = "arguments" not in item
    arguments = orjson.dumps({"input": item.get("input", item.get("action"))}).decode() if free else item["arguments"]
    return str(item["call_id"]), _flat(item.get("namespace"), item.get("name") or item["type"]), arguments


def _reasoning(item: Json) -> str:
    return base.text_in(item.get("content") or item.get("summary"))


def _part(part: Json) -> Json:
    if part.get("type") == "image_url":
        return {"type": "input_image", "image_url": part["image_url"]["url"]}
    return {"type": "input_text", "text": part["text"]} if part.get("type") == "text" else part


def _chat_content(content: Any) -> str | list[Json]:
    return base.chat_content([_chat_part(part) for part in base.parts_of(content)])


def _chat_part(part: Json) -> Json:
    if part.get("type") == "input_image":
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    return {"type": "text", "text": part["text"]} if "text" in part else part


def _add_to_chat(messages: list[Json], item: Json) -> None:
    """The items of one reply become one assistant message."""
    kind = item.get("type", "message")
    if kind == "message" and item["role"] != "assistant":
        role = "system" if item["role"] == "developer" else item["role"]
        messages.append({"role": role, "content": _chat_content(item["content"])})
    elif "call_id" in item and kind.endswith("_output"):
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _chat_content(item.get("output"))})
    elif "call_id" in item or kind in ("message", "reasoning"):
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        reply = messages[-1]
        if "call_id" in item:
            reply.setdefault("tool_calls", []).append(base.chat_call(*_call(item)))
        elif text := base.text_in(item["content"]) if kind == "message" else _reasoning(item):
            key = "content" if kind == "message" else "reasoning_content"
            reply[key] = f"{reply[key]}\n{text}" if reply.get(key) else text


def _chat_tools(tools: list[Json], namespace: str | None = None) -> list[Json]:
    """Function and free-text tools, with namespaces flattened. The others run on OpenAI's servers."""
    found: list[Json] = []
    for tool in tools:
        if tool["type"] == "namespace":
            found += _chat_tools(tool["tools"], tool["name"])
        elif tool["type"] in ("function", "custom"):
            schema = FREE_TEXT if tool["type"] == "custom" else tool.get("parameters") or {}
            found.append(base.chat_tool(_flat(namespace, tool["name"]), tool.get("description"), schema))
    return found


class ResponsesStream(Stream):
    def __init__(self) -> None:
        self._response: Json = {}
        self._items: list[Json] = []
        self._first_call: int | None = None

    def feed(self, event: Json) -> bool:
        kind, item = event.get("type", ""), event.get("item") or {}
        if "call_id" in item and self._first_call is None:
            self._first_call, self.closing = event.get("output_index", 0), True
        if kind == "response.output_item.done":
            self._items.append(item)
        elif kind in ENDS and self._response.get("status", "completed") == "completed":
            self._response = {"status": kind.removeprefix("response."), **event["response"]}
            self.complete = self.closing = True
        return bool(kind.endswith(".delta") and event.get("delta")) or kind == "response.output_item.done"

    def body(self) -> Json:
        """The items are those of the events. The closing copy may lack their encrypted reasoning, or have other ids."""
        closing = self._response.get("output") or []
        items = self._items if len(self._items) >= len(closing) else closing
        lost = self._first_call is not None and not any("call_id" in item for item in items)
        says_good = self._response.get("status") == "completed" and not self._response.get("incomplete_details")
        return self._response | {"output": items} | (LOST_CALL if lost and says_good else {})

    def cut_off(self, events: list[Json]) -> list[Json]:
        kept: list[Json] = []
        for event in events:
            if event.get("type") in ENDS:
                kept.append(event | {"type": "response.incomplete", "response": _cut_off(event["response"])})
                break
            if "call_id" not in (event.get("item") or {}) and (
                self._first_call is None or event.get("output_index", -1) < self._first_call
            ):
                kept.append(event)
        return kept
