"""OpenAI's Chat Completions."""

from __future__ import annotations

import os
from typing import Any

from uni_agent.model.dialects import base
from uni_agent.model.dialects.base import ENDINGS, Call, Dialect, Ending, Json, Reply, Stream
from uni_agent.usage import Usage

# In a stream these come whole, and some servers repeat them. Other texts come in pieces.
WHOLE = ("role", "id", "type", "name", "format", "thought_signature")
REASONS = ("finish_reason", "native_finish_reason")


class ChatDialect(Dialect):
    route = "chat/completions"
    cap_keys = ("max_tokens", "max_completion_tokens")
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    end_of_stream = b"data: [DONE]\n\n"

    def stream(self) -> Stream:
        return ChatStream()

    def read(self, body: Json) -> Reply:
        choice = body["choices"][0]
        message = {**choice["message"], "role": "assistant"}
        calls: list[Call] = []
        for sent in message.pop("tool_calls", None) or ():
            function, call_id = sent.get("function") or {}, str(sent.get("id") or "")
            if not call_id or any(call.id == call_id for call in calls):
                call_id = f"call_{os.urandom(6).hex()}"
            calls.append(call := Call.parse(call_id, function.get("name"), function.get("arguments")))
            function = {**function, "name": call.name, "arguments": call.text}
            message.setdefault("tool_calls", []).append(
                {"type": "function", **sent, "id": call_id, "function": function}
            )
        if message.get("content") is None:
            message["content"] = None if calls else ""
        refusal, reasoning = message.get("refusal"), message.get("reasoning_content") or message.get("reasoning")
        text = base.text_in(message["content"] or refusal)
        reasoning = reasoning if isinstance(reasoning, str) else ""
        return Reply(body, _reason(choice), text, reasoning, calls, message, _usage(body), bool(refusal))

    def error(self, body: Json) -> Any:
        return super().error(body) or next(
            (each["error"] for each in body.get("choices") or () if each.get("error")), None
        )

    def cut_off(self, body: Json) -> Json:
        return body | {"choices": [_without_calls(choice, "message") for choice in body["choices"]]}

    def events(self, body: Json) -> list[Json]:
        choice = dict(body["choices"][0])
        delta = dict(choice.pop("message"))
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta.get("tool_calls") or ())]
        return [body | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}]

    def whole(self, reply: Reply) -> Json:
        choice = reply.body["choices"][0] | {"index": 0, "message": reply.message}
        return reply.body | {"object": "chat.completion", "choices": [choice]}

    def conversation(self, request: Json) -> tuple[list[Json], list[Json]]:
        return list(request["messages"]), list(request.get("tools") or ())

    def settings(self, system: list[Json], tools: list[Json]) -> Json:
        return {"tools": tools} if tools else {}

    def items(self, messages: list[Json]) -> list[Json]:
        return messages

    def echo(self, reply: Reply) -> list[Json]:
        return [reply.message]


def _reason(choice: Json) -> str | None:
    """OpenRouter and LiteLLM turn a word that they do not know into "stop", and keep the vendor's beside it."""
    reason = choice.get("finish_reason")
    native = choice.get("native_finish_reason") or (choice.get("provider_specific_fields") or {}).get(
        "native_finish_reason"
    )
    told, hidden = ENDINGS.get(str(reason).lower()), ENDINGS.get(str(native).lower())
    if native and hidden is not Ending.GOOD and (not reason or told is Ending.GOOD or hidden is Ending.LOST_CALL):
        reason = native
    return str(reason) if reason else None


def _usage(body: Json) -> Usage:
    usage = body.get("usage") or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
    prompt, completion = base.count(usage.get("prompt_tokens")), base.count(usage.get("completion_tokens"))
    return Usage(prompt, base.count(cached), completion, base.amount(usage.get("cost")))


def _without_calls(choice: Json, key: str) -> Json:
    said = {name: value for name, value in (choice.get(key) or {}).items() if name != "tool_calls"}
    return {**choice, key: said, "finish_reason": "length" if choice.get("finish_reason") or key == "message" else None}


class ChatStream(Stream):
    def __init__(self) -> None:
        self._head: Json = {}
        self._choice: Json = {}
        self._message: Json = {}
        self._calls: list[Json] = []
        self._by_index: dict[Any, Json] = {}

    def feed(self, event: Json) -> bool:
        if not self._head:
            self._head = {key: value for key, value in event.items() if key != "choices"}
        if event.get("usage"):
            self._head["usage"] = event["usage"]
        wrote = False
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            self.closing |= bool(delta.get("tool_calls") or choice.get("finish_reason"))
            wrote |= any(value for key, value in delta.items() if key != "role")
            if not choice.get("index"):
                ends = {key: base.prevailing(self._choice.get(key), choice[key]) for key in REASONS if choice.get(key)}
                self._choice |= {key: value for key, value in choice.items() if value and key != "delta"} | ends
                self._add(delta)
        return wrote

    def _add(self, delta: Json) -> None:
        for key, value in delta.items():
            if key == "tool_calls":
                for piece in value or ():
                    self._add_to_call(piece)
            elif key == "content" and (isinstance(value, list) or type(self._message.get(key)) is list):
                self._add_parts(base.parts_of(value or None))
            else:
                _merge(self._message, key, value)

    def _add_parts(self, parts: list[Json]) -> None:
        """One reply's content may come partly as text and partly as a list of parts, such as its thinking."""
        if isinstance(text := self._message.get("content"), base.Pieces):
            self._message["content"] = base.parts_of("".join(text) or None)
        _merge(self._message, "content", parts)

    def _add_to_call(self, piece: Json) -> None:
        """Gemini gives every call the same index, or none, so a new id also starts a new call."""
        call = self._by_index.get(piece.get("index"))
        if call is None or (piece.get("id") and call.get("id") and piece["id"] != call["id"] and _names(piece)):
            call = self._by_index[piece.get("index")] = {}
            self._calls.append(call)
        for key, value in piece.items():
            if key != "index" and value is not None:
                _merge(call, key, value)

    def body(self) -> Json:
        message = base.joined(self._message | {"tool_calls": self._calls})
        return self._head | {"choices": [self._choice | {"message": message}]}

    def cut_off(self, events: list[Json]) -> list[Json]:
        return [
            event | {"choices": [_without_calls(choice, "delta") for choice in event.get("choices") or ()]}
            for event in events
        ]


def _names(piece: Json) -> bool:
    return bool((piece.get("function") or {}).get("name"))


def _merge(holder: Json, key: str, value: Any) -> None:
    """Add a piece of a streamed value, whatever the vendor calls it."""
    if isinstance(value, str) and key not in WHOLE:
        base.extend(holder, key, value)
    elif isinstance(value, dict):
        inner = holder[key] = holder.get(key) or {}
        for name, each in value.items():
            _merge(inner, name, each)
    elif isinstance(value, list):
        blocks = holder[key] = holder.get(key) or []
        for block in value:
            if blocks and _continues(blocks[-1], block):
                for name, each in block.items():
                    _merge(blocks[-1], name, each)
            else:
                blocks.append(dict(block) if isinstance(block, dict) else block)
    elif not holder.get(key):
        holder[key] = value


def _continues(last: Any, block: Any) -> bool:
    """Whether an entry of `reasoning_details` or `thinking_blocks` is a further piece of the one before it."""
    if not isinstance(last, dict) or not isinstance(block, dict) or "data" in block or any(last.get("signature") or ()):
        return False
    return "type" in block and all(last.get(key) == block.get(key) for key in ("type", "index"))
