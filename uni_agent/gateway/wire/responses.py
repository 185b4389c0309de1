"""OpenAI Responses, without stored state: each request holds its whole conversation."""

from __future__ import annotations

import itertools
import secrets
import time

import orjson

from uni_agent.gateway.conversation import ApiError, Call, Event, Json, Message, ReplyEnd, Request
from uni_agent.gateway.wire import Wire, named_event
from uni_agent.gateway.wire import fields as read
from uni_agent.gateway.wire.chat import Chat

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Responses(Wire):
    history_key = "input"

    def __init__(self, body: Json) -> None:
        for key in ("previous_response_id", "conversation", "background"):
            if body.get(key):
                raise ApiError(f"'{key}' is not supported: nothing is stored. Send the whole conversation in 'input'.")
        self._declared: dict[str, Json] = {}  # by the name that the model sees: how a call to the tool is written
        no_thinking = read.optional(body, "reasoning", dict, {}).get("effort") == "none"
        instructions = read.text_messages("system", [read.optional(body, "instructions", str, "")])
        self.request = Request(
            messages=instructions + read.not_empty(_messages(body), "input"),
            instructions=len(instructions),
            tools=self._tools(body),
            model=read.optional(body, "model", str, ""),
            stream=read.optional(body, "stream", bool, False),
            sampling=read.read_sampling(body),
            max_tokens=read.count(body, "max_output_tokens"),
            may_call=body.get("tool_choice") != "none",
            template_kwargs=read.read_template_kwargs(body, no_thinking),
        )
        self._head = {
            "id": "resp_" + secrets.token_hex(12),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.request.model,
            "parallel_tool_calls": True,
            "tool_choice": "auto" if self.request.may_call else "none",
            "tools": [],
        }
        self._numbers = itertools.count()
        self._items: list[Json] = []
        self._open: str | None = None  # the type of the part that is being written
        self._pieces: list[str] = []

    def _tools(self, holder: Json, namespace: str = "") -> list[Json]:
        """Function and free-text tools, with namespaces flattened. The others run on OpenAI's servers."""
        tools = []
        for tool in read.objects(holder, "tools"):
            kind = read.required(tool, "type", str)
            if kind == "namespace":
                tools += self._tools(tool, read.required(tool, "name", str))
            elif kind in ("function", "custom"):
                name = read.required(tool, "name", str)
                schema = _FREE_TEXT if kind == "custom" else read.optional(tool, "parameters", dict, {})
                tools.append(read.function_tool(_flat(namespace, name), tool, schema))
                written = {"type": "custom_tool_call" if kind == "custom" else "function_call", "name": name}
                self._declared[_flat(namespace, name)] = written | ({"namespace": namespace} if namespace else {})
        return tools

    def begin(self) -> bytes:
        return self._event("created", response=self._response("in_progress", [])) + self.ping()

    def ping(self) -> bytes:
        # An event, because Codex does not count a comment as a sign of life.
        return self._event("in_progress", response=self._response("in_progress", []))

    def add(self, event: Event) -> bytes:
        if isinstance(event, Call):
            return self._call(event)
        kind, out = "output_text" if event.kind == "text" else "reasoning_text", b""
        if self._open != kind:
            if event.kind == "text":
                out = self._start("msg", {"type": "message", "role": "assistant", "content": []})
            else:
                out = self._start("rs", {"type": "reasoning", "summary": [], "content": []})
            self._open = kind
            out += self._item_event("content_part.added", content_index=0, part=self._part())
        self._pieces.append(event.text)
        return out + self._item_event(f"{kind}.delta", content_index=0, delta=event.text, logprobs=[])

    def end(self, ending: ReplyEnd) -> bytes:
        out = self._close("incomplete" if ending.reason == "length" else "completed")
        response = self.whole(ending)
        return out + self._event(response["status"], response=response)

    def whole(self, ending: ReplyEnd) -> Json:
        status = "incomplete" if ending.reason == "length" else "completed"
        self._close(status)
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": ending.tokens,
            "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
            "total_tokens": self.prompt_tokens + ending.tokens,
            **ending.extra_usage(),
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._response(status, self._items) | {"usage": usage, "incomplete_details": details}

    def fail(self, problem: ApiError) -> bytes:
        """The SDK raises on the first of these events, and Codex acts on the second."""
        error = {"code": "server_error" if problem.status >= 500 else problem.code, "message": problem.message}
        first = {"type": "error", "sequence_number": next(self._numbers), "param": None, **error, **self.error(problem)}
        return named_event(first) + self._event("failed", response=self._response("failed", []) | {"error": error})

    @staticmethod
    def error(problem: ApiError) -> Json:
        return Chat.error(problem)

    def _call(self, call: Call) -> bytes:
        written = self._declared.get(call.name, {"type": "function_call", "name": call.name})
        key, topic, value = "arguments", "function_call_arguments", orjson.dumps(call.arguments).decode()
        if written["type"] == "custom_tool_call":
            text = call.parsed().get("input")
            key, topic, value = "input", "custom_tool_call_input", text if isinstance(text, str) else value
        out = self._start("fc", {**written, "call_id": call.id, key: ""})
        self._items[-1][key] = value
        out += self._item_event(f"{topic}.delta", delta=value)
        return out + self._item_event(f"{topic}.done", name=written["name"], **{key: value}) + self._done("completed")

    def _start(self, prefix: str, item: Json) -> bytes:
        out = self._close("completed")
        self._items.append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **item})
        return out + self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close(self, status: str) -> bytes:
        if self._open is None:
            return b""
        part = self._part()
        self._items[-1]["content"] = [part]
        out = self._item_event(f"{self._open}.done", content_index=0, text=part["text"], logprobs=[])
        self._open, self._pieces = None, []
        return out + self._item_event("content_part.done", content_index=0, part=part) + self._done(status)

    def _done(self, status: str) -> bytes:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _part(self) -> Json:
        part: Json = {"type": self._open, "text": "".join(self._pieces)}
        return part | {"annotations": []} if self._open == "output_text" else part

    def _item_event(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def _response(self, status: str, output: list[Json]) -> Json:
        return {**self._head, "status": status, "output": output, "error": None, "incomplete_details": None}


def _flat(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _messages(body: Json) -> list[Message]:
    if isinstance(body.get("input"), str):
        return [Message("user", body["input"])]
    messages: list[Message] = []
    for item in read.objects(body, "input"):
        kind = read.optional(item, "type", str, "message")
        if kind == "message" and item.get("role") == "assistant":
            read.last_reply(messages).text += "".join(read.texts(item, "content"))
        elif kind == "message":
            messages += read.text_messages(read.required(item, "role", str), read.texts(item, "content"))
        elif kind == "reasoning":
            parts = read.objects(item, "content") or read.objects(item, "summary")
            read.last_reply(messages).reasoning += "".join(read.required(part, "text", str) for part in parts)
        elif kind in ("function_call", "custom_tool_call"):
            reply = read.last_reply(messages)
            reply.calls = [*reply.calls, _call(item)]
        elif kind in ("function_call_output", "custom_tool_call_output"):
            text = "\n".join(read.result_texts(item, "output"))
            messages.append(Message("tool", text, call_id=read.optional(item, "call_id", str, "")))
        else:
            raise ApiError(
                f"An 'input' item of type '{kind[:100]}' is not supported. Send messages and function calls."
            )
    if len(messages) > 1 and messages[-1].reasoning and not (messages[-1].text or messages[-1].calls):
        messages.pop()  # Codex keeps the reasoning of a reply that broke off, and asks again
    return messages


def _call(item: Json) -> Call:
    name = _flat(read.optional(item, "namespace", str, ""), read.required(item, "name", str))
    free = item["type"] == "custom_tool_call"
    arguments = {"input": read.required(item, "input", str)} if free else read.optional(item, "arguments", str, "")
    return Call(name, arguments, read.optional(item, "call_id", str, ""))
