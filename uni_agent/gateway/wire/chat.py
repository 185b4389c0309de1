"""OpenAI Chat Completions."""

from __future__ import annotations

import secrets
import time

import orjson

from uni_agent.gateway.conversation import ApiError, Call, Event, Json, Message, ReplyEnd, Request
from uni_agent.gateway.wire import Wire
from uni_agent.gateway.wire import fields as read

_FINISH = {"stop": "stop", "calls": "tool_calls", "length": "length"}
_KEYS = {"text": "content", "reasoning": "reasoning_content"}


class Chat(Wire):
    history_key = "messages"

    def __init__(self, body: Json) -> None:
        if read.count(body, "n") not in (None, 1):
            raise ApiError("'n' must be 1. Send the request again for another sample.")
        self.request = Request(
            messages=read.not_empty(_messages(body), "messages"),
            tools=[_tool(tool) for tool in read.objects(body, "tools")],
            model=read.optional(body, "model", str, ""),
            stream=read.optional(body, "stream", bool, False),
            sampling=read.read_sampling(body),
            max_tokens=read.count(body, "max_completion_tokens") or read.count(body, "max_tokens"),
            stop=read.read_stop(body, "stop"),
            may_call=body.get("tool_choice") != "none",
            template_kwargs=read.read_template_kwargs(body, body.get("reasoning_effort") == "none"),
        )
        self._usage_chunk = bool(read.optional(body, "stream_options", dict, {}).get("include_usage"))
        self._head = {"id": "chatcmpl-" + secrets.token_hex(12), "created": int(time.time())}
        self._head["model"] = self.request.model
        self._texts: dict[str, list[str]] = {"text": [], "reasoning": []}
        self._calls: list[Json] = []

    def begin(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def ping(self) -> bytes:
        return b": keep-alive\n\n"

    def add(self, event: Event) -> bytes:
        if isinstance(event, Call):
            function = {"name": event.name, "arguments": orjson.dumps(event.arguments).decode()}
            self._calls.append({"id": event.id, "type": "function", "function": function})
            return self._delta({"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]})
        self._texts[event.kind].append(event.text)
        return self._delta({_KEYS[event.kind]: event.text})

    def end(self, ending: ReplyEnd) -> bytes:
        usage = self._chunk(choices=[], usage=self._usage(ending)) if self._usage_chunk else b""
        return self._delta({}, _FINISH[ending.reason]) + usage + b"data: [DONE]\n\n"

    def whole(self, ending: ReplyEnd) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self._texts["text"]) or (None if self._calls else "")}
        if self._texts["reasoning"]:
            message["reasoning_content"] = "".join(self._texts["reasoning"])
        if self._calls:
            message["tool_calls"] = self._calls
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _FINISH[ending.reason]}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": self._usage(ending)}

    def fail(self, problem: ApiError) -> bytes:
        return b"data: %b\n\n" % orjson.dumps(self.error(problem))

    @staticmethod
    def error(problem: ApiError) -> Json:
        kind = "server_error" if problem.status >= 500 else "invalid_request_error"
        return {"error": {"message": problem.message, "type": kind, "param": None, "code": problem.code}}

    def _usage(self, ending: ReplyEnd) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": ending.tokens,
            "total_tokens": self.prompt_tokens + ending.tokens,
            "prompt_tokens_details": {"cached_tokens": ending.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
            **ending.extra_usage(),
        }

    def _delta(self, delta: Json, finish: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def _chunk(self, **fields: object) -> bytes:
        return b"data: %b\n\n" % orjson.dumps({**self._head, "object": "chat.completion.chunk", **fields})


def _messages(body: Json) -> list[Message]:
    messages = []
    for message in read.objects(body, "messages"):
        role, text = message.get("role"), message.get("content")
        if type(text) is not str:
            text = "".join((read.result_texts if role == "tool" else read.texts)(message, "content"))
        if role == "tool":
            messages.append(Message("tool", text, call_id=read.optional(message, "tool_call_id", str, "")))
        elif role == "assistant":
            reasoning = message.get("reasoning_content") or message.get("reasoning")
            calls = [_call(call) for call in read.objects(message, "tool_calls")]
            messages.append(Message("assistant", text, reasoning if isinstance(reasoning, str) else "", calls))
        else:
            messages += read.text_messages(read.required(message, "role", str), [text])
    return messages


def _call(call: Json) -> Call:
    function = read.required(call, "function", dict)
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        arguments = read.optional(function, "arguments", dict, {})
    return Call(read.required(function, "name", str), arguments, read.optional(call, "id", str, ""))


def _tool(tool: Json) -> Json:
    function = read.required(tool, "function", dict)
    read.required(function, "name", str)
    read.optional(function, "parameters", dict, {})
    return {key: value for key, value in tool.items() if key != "cache_control"}
