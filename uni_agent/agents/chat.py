"""A conversation over OpenAI-compatible Chat Completions."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson

from uni_agent.errors import Fault, Kind
from uni_agent.files import MAX_DEPTH, too_deep
from uni_agent.model import ModelLink, Refused
from uni_agent.model.client import ABORTED, read_body
from uni_agent.results.atif import text_of
from uni_agent.results.recorder import ToolCall

BYTES_PER_TOKEN = 4
# With more room than this we send no `max_tokens` of our own: hosted APIs refuse one above their output limit.
LITTLE_ROOM = 8192
# How vLLM, SGLang and OpenAI say that they counted `max_tokens` against the context.
CAP_TOO_LARGE = re.compile(rb"max_(completion_)?tokens|the completion|output tokens")
REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_details")


@dataclass(frozen=True, slots=True)
class Reply:
    message: dict[str, Any]  # as it goes back to the model
    text: str
    reasoning: str | None
    calls: list[ToolCall]
    malformed: dict[str, str]  # by call id, what is wrong with its arguments
    cut_off: bool
    prompt_tokens: int | None
    completion_tokens: int | None


class Chat:
    """Each message is serialised once, however long the conversation grows."""

    def __init__(self, link: ModelLink, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
        self._link = link
        config, name = link.config, link.endpoint.model_name
        settings = {**({"model": name} if name else {}), **({"tools": tools} if tools else {}), **config.sampling()}
        settings |= {key: value for key, value in config.extra_body.items() if key not in ("messages", "stream")}
        self._cap_key = "max_completion_tokens" if "max_completion_tokens" in settings else "max_tokens"
        self._cap: int | None = settings.pop(self._cap_key, config.max_tokens_per_turn)
        self._body = bytearray(orjson.dumps({**settings, "messages": messages})[:-2])
        self._counted_bytes = 0
        self._counted_tokens = 0
        self._turns = 0

    @property
    def room(self) -> int | None:
        """Tokens left of `max_total_tokens`: by the endpoint's count, and an estimate for what came since."""
        if (budget := self._link.config.max_total_tokens) is None:
            return None
        return budget - self._counted_tokens - (len(self._body) - self._counted_bytes) // BYTES_PER_TOKEN

    def add(self, message: dict[str, Any]) -> None:
        self._body += b"," + orjson.dumps(message)

    async def ask(self) -> Reply:
        cap, room = self._cap, self.room
        if room is not None and room < (cap or LITTLE_ROOM):
            cap = room
        self._turns += 1
        try:
            reply = await self._post(cap)
        except Refused as refusal:
            if cap is None or not refusal.overflow or not CAP_TOO_LARGE.search(refusal.body):
                raise
            reply = await self._post(None)  # the prompt may still fit, and the server then gives it what is left
        self.add(reply.message)
        if reply.prompt_tokens:
            self._counted_bytes = len(self._body)
            self._counted_tokens = reply.prompt_tokens + (reply.completion_tokens or 0)
        return reply

    async def _post(self, cap: int | None) -> Reply:
        ending = b"]}" if cap is None else b"]," + orjson.dumps({self._cap_key: cap})[1:]
        return await self._link.post("chat/completions", b"".join((self._body, ending)), self._read)

    async def _read(self, response: aiohttp.ClientResponse) -> Reply:
        body = await read_body(response)
        try:
            return _parse(_loads(body), self._turns)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            said = " ".join(body[:300].decode(errors="replace").split())
            raise Fault(Kind.MODEL_SERVER, f"{self._link.endpoint} sent no chat completion: {said}") from None


def _loads(data: bytes | str) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:  # perhaps only half of a surrogate pair, or a bare newline in a string
        text = data if isinstance(data, str) else data.decode(errors="replace")
        return orjson.loads(json.dumps(json.loads(text, strict=False), ensure_ascii=False).encode(errors="replace"))


def _parse(completion: Any, turn: int) -> Reply:
    choice = completion["choices"][0]
    if choice.get("finish_reason") in ABORTED:
        raise ValueError("the engine gave up")
    sent, usage = choice["message"], completion.get("usage") or {}
    message: dict[str, Any] = {"role": "assistant", "content": sent.get("content") or ""}
    message |= {key: sent[key] for key in REASONING_KEYS if sent.get(key)}
    calls: list[ToolCall] = []
    malformed: dict[str, str] = {}
    for index, raw in enumerate(sent.get("tool_calls") or []):
        call, wire, problem = _parse_call(raw, f"call_{turn}_{index}", {each.id for each in calls})
        calls.append(call)
        message.setdefault("tool_calls", []).append(wire)
        if problem:
            malformed[call.id] = problem
    reasoning = sent.get("reasoning_content") or sent.get("reasoning")
    tokens = [usage.get(key) for key in ("prompt_tokens", "completion_tokens")]
    prompt_tokens, completion_tokens = (count if isinstance(count, int) else None for count in tokens)
    return Reply(
        message,
        text_of(message["content"]),
        text_of(reasoning) if reasoning else None,
        calls,
        malformed,
        choice.get("finish_reason") == "length",
        prompt_tokens,
        completion_tokens,
    )


def _parse_call(raw: dict[str, Any], spare_id: str, taken: set[str]) -> tuple[ToolCall, dict[str, Any], str | None]:
    """The call, its form for the history, and what is wrong with it. Servers refuse a history with broken JSON."""
    function = raw.get("function") or {}
    name, text = str(function.get("name") or "unnamed"), function.get("arguments") or "{}"
    call_id = str(raw["id"]) if raw.get("id") and str(raw["id"]) not in taken else spare_id
    text = text if isinstance(text, str) else json.dumps(text)
    try:
        arguments, problem = orjson.loads(text), None
        if not isinstance(arguments, dict):
            problem = "they must be a JSON object"
        elif too_deep(arguments):
            problem = f"they are nested more than {MAX_DEPTH} deep"
    except orjson.JSONDecodeError as error:
        problem = f"they are not valid JSON ({error})"
    if problem:
        arguments, text = {"malformed_arguments": text}, "{}"
    wire = {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
    wire |= {"extra_content": raw["extra_content"]} if raw.get("extra_content") else {}
    return ToolCall(call_id, name, arguments), wire, problem
