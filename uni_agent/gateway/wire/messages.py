"""Anthropic Messages."""

from __future__ import annotations

import secrets

import orjson

from uni_agent.gateway.conversation import ApiError, Call, Event, Json, Message, PromptTooLong, ReplyEnd, Request
from uni_agent.gateway.wire import Wire, named_event
from uni_agent.gateway.wire import fields as read

_STOP = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_SIGNATURE = "dW5zaWduZWQ="  # clients keep a thinking block only if it has one; ours is a placeholder


class Messages(Wire):
    history_key = ""  # its clients move `cache_control` from one message to the next

    def __init__(self, body: Json, counting: bool = False) -> None:
        messages = read.not_empty(_messages(body), "messages")
        if messages[-1].role == "assistant" and not counting:
            raise ApiError("Prefilling the reply is not supported: the last of 'messages' must not be the assistant's.")
        no_thinking = read.optional(body, "thinking", dict, {}).get("type") == "disabled"
        self.request = Request(
            messages=read.text_messages("system", read.texts(body, "system")) + messages,
            tools=[
                read.function_tool(read.required(tool, "name", str), tool, read.required(tool, "input_schema", dict))
                for tool in read.objects(body, "tools")
                if tool.get("type") in (None, "custom")  # the others run on Anthropic's servers
            ],
            model=read.optional(body, "model", str, ""),
            stream=read.optional(body, "stream", bool, False),
            sampling=read.read_sampling(body),
            max_tokens=read.count(body, "max_tokens"),
            stop=read.read_stop(body, "stop_sequences"),
            may_call=read.optional(body, "tool_choice", dict, {}).get("type") != "none",
            template_kwargs=read.read_template_kwargs(body, no_thinking),
        )
        self._id = "msg_" + secrets.token_hex(12)
        self._blocks: list[Json] = []
        self._open: str | None = None  # the type of the block that is being written
        self._pieces: list[str] = []

    def begin(self) -> bytes:
        return named_event({"type": "message_start", "message": self._message([], self._usage(0, 0))})

    def ping(self) -> bytes:
        return named_event({"type": "ping"})

    def add(self, event: Event) -> bytes:
        if isinstance(event, Call):
            out = self._start({"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
            self._blocks[-1]["input"] = event.arguments
            out += self._delta("input_json_delta", "partial_json", orjson.dumps(event.arguments).decode())
            return out + self._stop()
        kind, out = "text" if event.kind == "text" else "thinking", b""
        if self._open != kind:
            out = self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        self._pieces.append(event.text)
        return out + self._delta(f"{kind}_delta", kind, event.text)

    def end(self, ending: ReplyEnd) -> bytes:
        delta = {"type": "message_delta", "delta": _stop(ending), "usage": self._final_usage(ending)}
        return self._stop() + named_event(delta) + named_event({"type": "message_stop"})

    def whole(self, ending: ReplyEnd) -> Json:
        self._stop()
        return self._message(self._blocks, self._final_usage(ending)) | _stop(ending)

    def fail(self, problem: ApiError) -> bytes:
        return named_event(self.error(problem))

    @staticmethod
    def error(problem: ApiError) -> Json:
        kind = "api_error" if problem.status >= 500 else _ERRORS.get(problem.status, "invalid_request_error")
        message = problem.message
        if isinstance(problem, PromptTooLong):  # Claude Code compacts on these words
            message = f"prompt is too long: {problem.tokens} tokens > {min(problem.limit, problem.tokens - 1)} maximum"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _start(self, block: Json) -> bytes:
        out = self._stop()
        self._blocks.append(block)
        self._open = block["type"]
        return out + self._event("content_block_start", content_block=block)

    def _delta(self, kind: str, key: str, value: str) -> bytes:
        return self._event("content_block_delta", delta={"type": kind, key: value})

    def _stop(self) -> bytes:
        if self._open is None:
            return b""
        out = b""
        if self._open != "tool_use":
            self._blocks[-1][self._open] = "".join(self._pieces)
        if self._open == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            out = self._delta("signature_delta", "signature", _SIGNATURE)
        self._open, self._pieces = None, []
        return out + self._event("content_block_stop")

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event({"type": kind, "index": len(self._blocks) - 1, **fields})

    def _final_usage(self, ending: ReplyEnd) -> Json:
        return self._usage(ending.tokens, ending.cached_tokens) | ending.extra_usage()

    def _usage(self, tokens: int, cached: int) -> Json:
        """In this API, `input_tokens` leaves out those that were cached."""
        cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}
        return {"input_tokens": self.prompt_tokens - cached, "output_tokens": tokens, **cache}

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.request.model}
        return {**head, "content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}


def _stop(ending: ReplyEnd) -> Json:
    if ending.stop_text and ending.reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_text}
    return {"stop_reason": _STOP[ending.reason], "stop_sequence": None}


def _messages(body: Json) -> list[Message]:
    messages: list[Message] = []
    for message in read.objects(body, "messages"):
        role, content = read.required(message, "role", str), message.get("content")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else read.objects(message, "content")
        if role == "assistant":
            _add_to_reply(read.last_reply(messages), blocks)
            continue
        texts, as_text = [], read.part_text
        for block in blocks:
            if block.get("type") == "tool_result":
                as_text = read.result_text  # Claude Code puts a file that its tool has read after the result
                text = "\n".join(read.result_texts(block, "content"))
                messages.append(Message("tool", text, call_id=read.optional(block, "tool_use_id", str, "")))
            else:
                texts.append(as_text(block))
        if texts or not blocks:
            messages += read.text_messages(role, texts)
    return messages


def _add_to_reply(reply: Message, blocks: list[Json]) -> None:
    calls = list(reply.calls)
    for block in blocks:
        kind = block.get("type")
        if kind == "tool_use":
            name, arguments = read.required(block, "name", str), read.optional(block, "input", dict, {})
            calls.append(Call(name, arguments, read.optional(block, "id", str, "")))
        elif kind == "thinking":
            reply.reasoning += read.optional(block, "thinking", str, "")
        elif kind != "redacted_thinking":
            reply.text += read.part_text(block)
    reply.calls = calls
