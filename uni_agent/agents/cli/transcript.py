"""Puts the pieces that a CLI reports together into the steps of a trajectory."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

import orjson

from uni_agent.files import too_deep
from uni_agent.jsontext import loads_or_none
from uni_agent.model.dialects.base import chat_call, chat_reply
from uni_agent.model.meter import Meter
from uni_agent.results.atif import text_of
from uni_agent.results.recorder import Recorder, ToolCall
from uni_agent.usage import Usage

MAX_DEPTH = 100  # of a call's arguments; deeper ones are kept as text


@dataclass
class _Reply:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class Transcript:
    """`say`, `think`, `call` and `count` add to the model's current reply. `end` records it, and so does a `result`.

    The time up to a reply's end is taken as the model's, and the time up to a result as the tool's. With a `meter`
    the CLI's calls bypass the link, so its usage and its conversation are taken from here.
    """

    def __init__(self, recorder: Recorder, meter: Meter | None = None) -> None:
        self.recorder = recorder
        self._meter = meter
        self._main_calls: set[str] = set()  # those that are not a sub-agent's
        self._unseen: list[bytes] = []  # messages that the model has not replied to yet
        self.open_calls: set[str] = set()
        self.has_called = self.mentions_kill = False
        self._reply: _Reply | None = None
        self._since = time.monotonic()

    @property
    def _current(self) -> _Reply:
        self._reply = self._reply or _Reply()
        return self._reply

    def say(self, content: Any) -> None:
        """Add text to the current reply."""
        self._current.text.append(text_of(content))

    def think(self, content: Any) -> None:
        """Add reasoning to the current reply."""
        self._current.reasoning.append(text_of(content))

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        """Add a tool call to the current reply. `arguments` is a mapping, or text that may be JSON."""
        parsed = loads_or_none(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(parsed, dict) or too_deep(parsed, MAX_DEPTH):
            parsed = {"input": arguments if isinstance(arguments, str) else "[not a usable JSON object]"}
        self._current.calls.append(ToolCall(str(call_id), str(name), parsed))
        self.open_calls.add(str(call_id))
        self.has_called = True
        self.mentions_kill |= "kill" in str(parsed)

    def count(self, prompt_tokens: int | None, completion_tokens: int | None, cached_tokens: int | None = None) -> None:
        """Set the reply's token counts. A count that is None or 0 leaves the earlier one in place."""
        reply = self._current
        reply.prompt_tokens = _count(prompt_tokens) or reply.prompt_tokens
        reply.completion_tokens = _count(completion_tokens) or reply.completion_tokens
        reply.cached_tokens = _count(cached_tokens) or reply.cached_tokens

    def total(self, prompt_tokens: int, completion_tokens: int) -> None:
        """The CLI's own sums, which may hold requests that it showed no reply for."""
        self.end()
        record = self.recorder.record
        record.prompt_tokens = max(record.prompt_tokens, _count(prompt_tokens) or 0)
        record.completion_tokens = max(record.completion_tokens, _count(completion_tokens) or 0)
        if self._meter:
            seen = self._meter.usage
            more = Usage(
                record.prompt_tokens - seen.prompt_tokens, 0, record.completion_tokens - seen.completion_tokens
            )
            if more != Usage():
                self._meter.add(more)

    def end(self, **extra: Any) -> None:
        """Record the current reply as a step."""
        if reply := self._reply:
            self._reply = None
            self.recorder.step(
                "\n".join(reply.text),
                reasoning="\n".join(reply.reasoning),
                calls=reply.calls,
                prompt_tokens=reply.prompt_tokens,
                completion_tokens=reply.completion_tokens,
                seconds=self.lap(),
                extra=extra,
            )
            if self._meter:
                usage = Usage(reply.prompt_tokens or 0, reply.cached_tokens or 0, reply.completion_tokens or 0)
                self._meter.add(usage, main="parent_call" not in extra)
                if "parent_call" not in extra:
                    self._keep(reply)

    def _keep(self, reply: _Reply) -> None:
        calls = [chat_call(call.id, call.name, orjson.dumps(call.arguments).decode()) for call in reply.calls]
        message = chat_reply("\n".join(reply.text), "\n".join(reply.reasoning), calls)
        self.recorder.conversation.extend([*self._unseen, orjson.dumps(message)])
        self._unseen, self._main_calls = [], {call.id for call in reply.calls}

    def result(self, call_id: str, content: Any) -> None:
        """Record the result of a tool call."""
        self.end()
        self.open_calls.discard(call_id)
        self.recorder.observe(call_id, text_of(content), seconds=self.lap())
        if call_id in self._main_calls:
            self._unseen.append(orjson.dumps({"role": "tool", "tool_call_id": call_id, "content": text_of(content)}))

    def note(self, role: str, content: Any) -> None:
        """A message that the CLI itself adds to the conversation."""
        self.end()
        self.recorder.message(role, content)
        if self._meter and self.recorder.record.steps:
            self._unseen.append(orjson.dumps({"role": role, "content": text_of(content)}))

    def started(self, version: str) -> None:
        """The CLI is up. What it took so far was set-up."""
        self.recorder.record.agent_version = str(version)[:100]
        self.recorder.add_time("setup", self.lap())

    def lap(self) -> float:
        since, self._since = self._since, time.monotonic()
        return self._since - since


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 1 << 40 else None
