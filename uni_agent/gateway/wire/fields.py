"""Reading the fields that the chat APIs share. A field of the wrong type is a 400 that names it."""

from __future__ import annotations

from typing import Any, TypeVar

from uni_agent.gateway.conversation import ApiError, Json, Message

T = TypeVar("T")

# The type, and the lowest and highest value.
SAMPLING: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, 2),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, 2**31),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 2),
    "seed": (int, -(2**63), 2**63 - 1),
}
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
_NAMES = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_BILLING = "x-anthropic-billing-header:"


def required(body: Json, key: str, kind: type[T]) -> T:
    value = body.get(key)
    if not isinstance(value, kind):
        raise ApiError(f"'{key}' must be {_NAMES[kind]}.")
    return value


def optional(body: Json, key: str, kind: type[T], default: T) -> T:
    return default if body.get(key) is None else required(body, key, kind)


def objects(body: Json, key: str) -> list[Json]:
    items: list[Any] = optional(body, key, list, [])
    for item in items:
        if type(item) is not dict:
            raise ApiError(f"'{key}' must be a list of objects.")
    return items


def count(body: Json, key: str) -> int | None:
    value = body.get(key)
    if value is not None and (type(value) is not int or value < 1):
        raise ApiError(f"'{key}' must be a whole number above 0.")
    return value


def read_sampling(body: Json) -> Json:
    sampling = {key: body[key] for key in SAMPLING if body.get(key) is not None}
    for key, value in sampling.items():
        kind, low, high = SAMPLING[key]
        if type(value) not in (int, kind) or not low <= value <= high:
            raise ApiError(f"'{key}' must be {'a whole number' if kind is int else 'a number'} from {low} to {high}.")
    if sampling.get("top_p") == 0:  # the chat APIs allow it and the engines do not; both mean the likeliest token
        sampling["top_p"] = 1e-9
    return sampling


def read_stop(body: Json, key: str) -> list[str]:
    stops: list[Any] = [body[key]] if isinstance(body.get(key), str) else optional(body, key, list, [])
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise ApiError(f"'{key}' must be at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters.")
    return [stop for stop in stops if stop]


def read_template_kwargs(body: Json, no_thinking: bool) -> Json:
    given: Json = optional(body, "chat_template_kwargs", dict, {})
    for key, value in given.items():
        if key.endswith("_token") or isinstance(value, dict | list):
            raise ApiError("'chat_template_kwargs' may hold only plain values, and no token.")
    return ({"enable_thinking": False} if no_thinking else {}) | given


def part_text(part: Json) -> str:
    kind = required(part, "type", str)
    if kind not in _TEXT_PARTS:
        raise ApiError(
            f"Content of type '{kind[:100]}' is not supported. Send text only: no images, audio or files.",
            code="unsupported_content",
        )
    return required(part, _TEXT_PARTS[kind], str)


def texts(body: Json, key: str) -> list[str]:
    """Content that is a string, a list of text parts, or absent."""
    value = body.get(key)
    return [value] if isinstance(value, str) else [part_text(part) for part in objects(body, key)]


def result_texts(body: Json, key: str) -> list[str]:
    """A tool's result. The agent chose to call the tool, so other content than text becomes a note, not an error."""
    value = body.get(key)
    return [value] if isinstance(value, str) else [result_text(part) for part in objects(body, key)]


def result_text(part: Json) -> str:
    kind = required(part, "type", str)
    if kind in _TEXT_PARTS:
        return part_text(part)
    return f"[{'An image' if 'image' in kind else 'An attachment'} was left out: this model reads only text.]"


def text_messages(role: str, parts: list[str]) -> list[Message]:
    """A system or user message, one entry for each text block."""
    if role not in ("system", "developer", "user"):
        raise ApiError(f"A message's 'role' cannot be '{role[:100]}'.")
    if role != "user":
        role = "system"
        # Claude Code's billing line is for Anthropic's servers, and changes from one request to the next.
        parts = [part.partition("\n")[2].lstrip("\n") if part.startswith(_BILLING) else part for part in parts]
        if not any(parts):
            return []
    return [Message(role, part, joined=at > 0) for at, part in enumerate([part for part in parts if part] or [""])]


def last_reply(messages: list[Message]) -> Message:
    """The assistant message that further blocks or items belong to."""
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]


def function_tool(name: str, tool: Json, schema: Json) -> Json:
    description = {} if tool.get("description") is None else {"description": required(tool, "description", str)}
    return {"type": "function", "function": {"name": name, **description, "parameters": schema}}


def not_empty(messages: list[Message], key: str) -> list[Message]:
    if not messages:
        raise ApiError(f"'{key}' must hold at least one message.")
    return messages
