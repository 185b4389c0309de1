"""What every dialect provides, and the form of a reply that is the same for all of them."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

import orjson

from uni_agent.files import MAX_DEPTH, too_deep
from uni_agent.usage import Usage

Json = dict[str, Any]

# What reading JSON of an unexpected shape raises.
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
REPLY_KEYS = ("choices", "content", "output", "type", "usage")  # any reply or event of a stream has one of these
MAX_CUT_OFFS = 4  # in a row; the last of them ends an episode, as it does in Claude Code
CUT_OFF_NOTE = (
    "Your last reply was cut off at the output token limit, so no tool call in it was run. "
    "Go on with a shorter reply, and split a large edit into several calls."
)


class Ending(Enum):
    """How a reply ended. Only the first three are the model's own doing."""

    GOOD = auto()
    CUT_OFF = auto()  # at the output cap
    LOST_CALL = auto()  # the model made a call, and the server could not deliver it
    CONTEXT_FULL = auto()
    FILTERED = auto()  # by the vendor's content filter
    BROKEN = auto()


# The words of every wire format are in one table, because proxies pass one vendor's words on in another's format.
# A word that is not here is a broken reply.
ENDINGS = {
    word: ending
    for ending, words in {
        Ending.GOOD: "stop tool_calls tool_call function_call tool_use end_turn stop_sequence eos eos_token "
        "complete completed",
        Ending.CUT_OFF: "length max_tokens max_output_tokens model_length",
        Ending.LOST_CALL: "malformed_function_call unexpected_tool_call",
        Ending.CONTEXT_FULL: "model_context_window_exceeded",
        Ending.FILTERED: "content_filter content_filtered refusal safety sensitive recitation prohibited_content",
    }.items()
    for word in words.split()
}
PROMISES_A_CALL = ("tool_calls", "tool_call", "function_call", "tool_use")
NO_ENDING_YET = ("null", "none")  # some servers send these as text in mid-stream


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: Json
    text: str  # the arguments as JSON that may go back to the server, which refuses a history with broken JSON
    problem: str | None = None  # what is wrong with the arguments that the model wrote

    @classmethod
    def parse(cls, call_id: str, name: Any, given: Any) -> Call:
        name = str(name or "unnamed")
        text = (given or "{}") if isinstance(given, str | None) else json.dumps(given)
        try:
            arguments = orjson.loads(text)
        except orjson.JSONDecodeError as error:
            problem = f"they are not valid JSON ({error})"
        else:
            if isinstance(arguments, dict) and not too_deep(arguments):
                return cls(call_id, name, arguments, text)
            deep = isinstance(arguments, dict)
            problem = f"they are nested more than {MAX_DEPTH} deep" if deep else "they must be a JSON object"
        return cls(call_id, name, {"malformed_arguments": text}, "{}", problem)


@dataclass(slots=True)
class Reply:
    body: Json  # as the server would send it unstreamed
    reason: str | None  # the server's word for how it ended
    text: str
    reasoning: str
    calls: list[Call]
    message: Json  # in OpenAI's chat form
    usage: Usage
    refusal: bool = False  # the model declined the task
    ending: Ending = Ending.BROKEN  # the link sets this, by `ending_of`

    @property
    def unreadable_calls(self) -> int:
        """The calls that the model tried to make and that never arrived. The gateway counts them in `usage`."""
        return count((self.body.get("usage") or {}).get("unreadable_calls")) or int(self.ending is Ending.LOST_CALL)


def is_models_own(reason: object) -> bool:
    """Whether a reply that ended with this word was ended by the model or its cap, and not by a failure."""
    return ENDINGS.get(str(reason).lower()) in (Ending.GOOD, Ending.CUT_OFF, Ending.LOST_CALL)


def prevailing(earlier: Any, later: Any) -> Any:
    """Of two endings in one stream. A proxy may close a reply that failed or was cut off with a `stop` of its own."""
    word = str(earlier or None).lower()
    says_more = word not in NO_ENDING_YET and (ENDINGS.get(word) is not Ending.GOOD or word in PROMISES_A_CALL)
    return earlier if not later or (says_more and ENDINGS.get(str(later).lower()) is Ending.GOOD) else later


def ending_of(reply: Reply, complete: bool) -> Ending:
    """`complete` says that the body or stream came to its proper end."""
    if not reply.reason:
        whole_calls = reply.calls and not any(call.problem for call in reply.calls)
        return Ending.GOOD if complete and whole_calls else Ending.BROKEN
    ending = ENDINGS.get(reply.reason.lower(), Ending.BROKEN)
    if ending is not Ending.GOOD or reply.calls:
        return ending
    if reply.reason.lower() in PROMISES_A_CALL:
        return Ending.LOST_CALL
    wrote = reply.text or reply.reasoning or reply.refusal or reply.usage.completion_tokens
    return Ending.GOOD if wrote else Ending.BROKEN


class Stream(ABC):
    """Puts the events of one streamed reply together."""

    complete = False  # the event that closes the stream has come
    closing = False  # a tool call or the ending has begun: from here on a client must wait for our judgement

    @abstractmethod
    def feed(self, event: Json) -> bool:
        """Take an event, and say whether it holds something that the model wrote. A keep-alive does not."""

    @abstractmethod
    def body(self) -> Json:
        """The reply so far, as the server would send it unstreamed."""

    @abstractmethod
    def cut_off(self, events: list[Json]) -> list[Json]:
        """The stream's last events, changed to hold no tool call and to end at the output cap."""


class Dialect(ABC):
    route: ClassVar[str]
    history_key: ClassVar[str] = "messages"
    cap_keys: ClassVar[tuple[str, ...]]  # the names of the output cap, the usual one first
    default_cap: ClassVar[int | None] = None  # for a format that requires one
    streaming: ClassVar[Json] = {"stream": True}  # the settings that ask for a stream with token counts
    end_of_stream: ClassVar[bytes] = b""

    # Reading replies.

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def read(self, body: Json) -> Reply:
        """Raises one of MISSHAPEN if the body is not a reply."""

    def error(self, body: Json) -> Any:
        """The error that a body or an event holds, although the HTTP status was 200."""
        is_error = "error" in (body.get("object"), body.get("type"))
        is_bare = isinstance(body.get("message") or body.get("detail"), str) and body.keys().isdisjoint(REPLY_KEYS)
        return body.get("error") or (body if is_error or is_bare else None)

    @abstractmethod
    def cut_off(self, body: Json) -> Json:
        """The body, changed to hold no tool call and to end at the output cap."""

    @abstractmethod
    def events(self, body: Json) -> list[Json]:
        """A reply that came whole, as the events of a stream."""

    def whole(self, reply: Reply) -> Json:
        """A reply that came as a stream, as one body."""
        return reply.body

    # Reading requests.

    @abstractmethod
    def conversation(self, request: Json) -> tuple[list[Json], list[Json]]:
        """A request's messages and tools, in OpenAI's chat form."""

    # Writing requests.

    @abstractmethod
    def settings(self, system: list[Json], tools: list[Json]) -> Json:
        """The keys of a request that hold the tools and, in a format that keeps them apart, the system messages."""

    @abstractmethod
    def items(self, messages: list[Json]) -> list[Json]:
        """Messages in OpenAI's chat form, as entries of this format's history."""

    @abstractmethod
    def echo(self, reply: Reply) -> list[Json]:
        """A reply as entries of the history, with all the reasoning state that the vendor wants back."""

    def cached(self, item: Json) -> Json:
        """The history's last entry, marked so that the server caches the prompt up to it."""
        return item


class Pieces(list[str]):
    """A text that arrives in parts."""


def extend(holder: Json, key: str, text: str) -> None:
    if not isinstance(pieces := holder.get(key), Pieces):
        pieces = holder[key] = Pieces([pieces] if isinstance(pieces, str) else [])
    pieces.append(text)


def joined(value: Any) -> Any:
    """A copy in which all Pieces are text."""
    if isinstance(value, Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {key: joined(each) for key, each in value.items()}
    return [joined(each) for each in value] if isinstance(value, list) else value


def parts_of(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def text_in(content: Any, between: str = "\n") -> str:
    if isinstance(content, str):
        return content
    return between.join(part["text"] for part in parts_of(content) if isinstance(part.get("text"), str))


def chat_content(parts: list[Json]) -> str | list[Json]:
    """Plain text, unless a part is something else, such as an image."""
    return text_in(parts) if all(part.get("type") == "text" for part in parts) else parts


def chat_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_reply(text: str, reasoning: str, calls: list[Json]) -> Json:
    message: Json = {"role": "assistant", "content": text}
    return message | ({"reasoning_content": reasoning} if reasoning else {}) | ({"tool_calls": calls} if calls else {})


def chat_tool(name: str, description: Any, parameters: Any) -> Json:
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def count(value: Any) -> int:
    return value if type(value) is int and 0 <= value < 1 << 40 else 0


def amount(value: Any) -> float | None:
    """A number of dollars or seconds, which a header gives as text."""
    if value is None:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) and number >= 0 else None
