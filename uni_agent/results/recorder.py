"""Writes one attempt's task.log, trajectory.json and conversation as things happen, and counts its steps and time."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson

from uni_agent.files import replace_bytes
from uni_agent.results import layout
from uni_agent.results.atif import TrajectoryFile, text_of
from uni_agent.results.conversation import ConversationLog
from uni_agent.results.failures import LoopWatch
from uni_agent.results.record import Record
from uni_agent.version import __version__

# What a terminal would act on, were it in the output of `tail -f`.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
SHORTEST_SECRET = 8  # stand-ins such as "EMPTY" are ordinary words


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


class Recorder:
    """With no folder it only counts. All text must be valid Unicode."""

    def __init__(self, folder: Path | None, record: Record, agent: str = "", model: str | None = None) -> None:
        self.folder = folder
        self.record = record
        self.on_step: Callable[[int], None] = lambda _number: None
        self.conversation = ConversationLog(folder, self._redact_json)
        self.answer = ""  # the agent's last text, unless the agent sets its final answer here afterwards
        self._loops = LoopWatch()
        self._agent = agent
        self._model = model
        self._secrets: list[str] = []
        self._trajectory: TrajectoryFile | None = None
        self._open_calls: set[str] = set()
        self._log = None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            self._log = open(folder / layout.TASK_LOG, "ab", buffering=0)  # noqa: SIM115

    def keep_secret(self, secret: str | None) -> None:
        if secret and len(secret) >= SHORTEST_SECRET and secret not in self._secrets:
            self._secrets.append(secret)

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def _redact_json(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(orjson.dumps(secret)[1:-1], b"[key]")
        return data

    def log(self, event: str, text: str = "") -> None:
        if self._log:
            self._write_log(_entry(event, text))

    def message(self, role: str, content: Any) -> None:
        """A message that is not the model's: a prompt, or a note from the harness."""
        text = self.redact(text_of(content))
        self.log(role, text)
        source = {"system": "system", "developer": "system", "assistant": "agent"}.get(role, "user")
        self._add_step({"source": source, "message": text})

    def step(
        self,
        message: str,
        *,
        reasoning: str | None = None,
        calls: Sequence[ToolCall] = (),
        prompt_tokens: int | None = None,
        completion_tokens: int | None = None,
        seconds: float = 0,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """One reply of the model, which took `seconds`."""
        if message.strip() and "parent_call" not in (extra or ()):  # that marks a sub-agent's step
            self.answer = message
        self.record.steps += 1
        self.on_step(self.record.steps)
        if calls and self._loops.is_loop(hash(orjson.dumps([(call.name, call.arguments) for call in calls]))):
            self.record.signs = ["loop"]
        self.record.prompt_tokens += prompt_tokens or 0
        self.record.completion_tokens += completion_tokens or 0
        self.add_time("model", seconds)
        if not self._log:
            return
        step: dict[str, Any] = {
            "source": "agent",
            "message": self.redact(message),
            "metrics": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens},
            "extra": {"seconds": round(seconds, 3), **(extra or {})},
        }
        text = _entry(f"step {self.record.steps}", message)
        if reasoning:
            step["reasoning_content"] = self.redact(reasoning)
            text = _entry("reasoning", reasoning) + text
        for call in calls:
            arguments = self.redact(orjson.dumps(call.arguments).decode())
            text += _entry("call", f"{call.name} {arguments}")
            step.setdefault("tool_calls", []).append(
                {"tool_call_id": call.id, "function_name": call.name, "arguments": orjson.Fragment(arguments)}
            )
        self._write_log(text)
        self._add_step(step)
        self._open_calls = {call.id for call in calls}

    def observe(self, call_id: str | None, content: str, *, seconds: float = 0) -> None:
        """A tool's result, which joins the last step."""
        self.add_time("tools", seconds)
        if not self._log:
            return
        self.log("result", content)
        if self._trajectory:
            source = call_id if call_id in self._open_calls else None
            result = {
                "source_call_id": source,
                "content": self.redact(content),
                "extra": {"seconds": round(seconds, 3)},
            }
            self._trajectory.add_result(result)
            self._trajectory.flush(self._summary())

    def add_time(self, phase: str, seconds: float) -> None:
        self.record.seconds[phase] = round(self.record.seconds.get(phase, 0) + seconds, 6)

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.add_time(phase, time.monotonic() - started)

    def save(self, name: str, data: bytes) -> None:
        if self.folder:
            if not os.path.isdir(self.folder):  # if the log folder was deleted, the run's claim reports that
                self.folder.mkdir(parents=True, exist_ok=True)
            replace_bytes(self.folder, name, data)

    def close(self) -> None:
        if self._trajectory:
            with contextlib.suppress(OSError):
                self._trajectory.flush(self._summary())
            self._trajectory.close()
        if self._log:
            self._log.close()

    def _write_log(self, text: str) -> None:
        assert self._log
        data = CONTROL.sub(_escape, self.redact(text)).encode(errors="replace")
        while data:
            data = data[self._log.write(data) :]

    def _add_step(self, step: dict[str, Any]) -> None:
        if self.folder:
            self._trajectory = self._trajectory or TrajectoryFile(self.folder / layout.TRAJECTORY, self.record.log_id)
            self._open_calls = set()
            self._trajectory.add_step({"timestamp": datetime.now(UTC), **step})
            self._trajectory.flush(self._summary())

    def _summary(self) -> dict[str, Any]:
        record = self.record
        return {
            "agent": {"name": self._agent, "version": record.agent_version or __version__, "model_name": self._model},
            "final_metrics": {
                "total_prompt_tokens": record.prompt_tokens,
                "total_completion_tokens": record.completion_tokens,
            },
            "extra": {"instance_id": record.instance_id, "stop_reason": record.stop_reason},
        }


def log_line(event: str, text: str) -> bytes:
    """An entry for another log of the same form."""
    return CONTROL.sub(_escape, _entry(event, text)).encode(errors="replace")


def _entry(event: str, text: str) -> str:
    """Further lines are indented, so that no text can pass for an entry."""
    body = text.replace("\r\n", "\n").rstrip("\n").replace("\n", "\n    ")
    return f"{_timestamp(int(time.time()))} [{event}] {body}\n"


@functools.lru_cache(1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


def _escape(match: re.Match[str]) -> str:
    return f"\\x{ord(match[0]):02x}"
