"""A run's rollouts as fine-tuning data: conversations, or exact tokens. Only one rollout is in memory at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from uni_agent.errors import BadInput
from uni_agent.results import layout, tables
from uni_agent.results.atif import text_of
from uni_agent.results.conversation import Conversation, read_conversation
from uni_agent.results.folder import open_inside
from uni_agent.results.journal import Run
from uni_agent.results.record import SHORTCUT_FLAGS, Record

NO_VERDICT = "have no verdict, and were left out"
OTHER_OUTCOME = "have another outcome, and were left out"
SHORTCUT = "are flagged for a shortcut, and were left out (--include-flagged keeps them)"
UNREADABLE = "have files that are missing or damaged, and were left out"
NO_TOKENS = "have no tokens, as only a run through gateways keeps those, and were left out"
NO_REPLY = "have no reply of a model, as in a run of `oracle` or `grade`, and were left out"
REBUILT = (
    "were stored by an older release, so their messages are rebuilt from trajectory.json. They lack the tool schemas, "
    "any images, and an agent CLI's system prompt"
)
TOO_LONG = (
    "have a line of about 1 MB or more, which `datasets` cannot read from JSON Lines with pyarrow 27. For `datasets`, "
    "export to a .parquet file"
)
LONG_LINE = 800_000  # the limit is a million bytes, and `datasets` first adds escapes
FIRST_CHUNK = 10 << 20  # the bytes of a JSON Lines file from which `datasets` infers the types of its columns


class Export:
    """`remarks` counts the rollouts that were left out or are incomplete, by the reason."""

    def __init__(self, log_dir: Path, run: Run, outcomes: Collection[str], include_flagged: bool) -> None:
        self.remarks = Counter[str]()
        self.written = 0
        self._log_dir = log_dir
        self._run = run
        self._outcomes = outcomes
        self._include_flagged = include_flagged
        self._shapes: dict[Hashable, tuple[str, int]] = {}  # each one's first rollout, and where its line starts

    def write(self, form: str, path: Path) -> None:
        if path.suffix.lower() == ".parquet":
            rows = (row for _, row in self._rows(form, self._run.rollouts()))
            if form == "messages":  # each tool's parameters have a shape of their own
                rows = (row | {"tools": orjson.dumps(row["tools"]).decode()} for row in rows)
            tables.write_table(path, rows, lambda: _schema(form))
            return
        tables.write_table(path, self._json_rows(form, self._run.rollouts()), lambda: None)
        if any(start >= FIRST_CHUNK for _, start in self._shapes.values()):
            # `datasets` would refuse the line with the late shape, so one line of each shape moves to the top.
            firsts = {log_id for log_id, _ in self._shapes.values()}
            records = sorted(self._run.rollouts(), key=lambda record: record.log_id not in firsts)
            self.remarks, self.written = Counter(), 0
            tables.write_table(path, self._json_rows(form, records), lambda: None)

    def _json_rows(self, form: str, records: Iterable[Record]) -> Iterator[dict[str, Any]]:
        """The rows, watched for what `datasets` cannot read from JSON Lines."""
        start, too_long = 0, set()
        for log_id, row in self._rows(form, records):
            if form == "messages":  # once messages differ in their keys, it takes any, so one such line stands for all
                for shape in (any(len(message) > 2 for message in row["messages"]), _shape(row["tools"])):
                    self._shapes.setdefault(shape, (log_id, start))
            start += (size := len(orjson.dumps(row)) + 1)
            if size > LONG_LINE:
                too_long.add(log_id)
            yield row
        self.remarks += Counter({TOO_LONG: len(too_long)})

    def _rows(self, form: str, records: Iterable[Record]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each row with its rollout's log id."""
        for record in records:
            if reason := self._why_left_out(record):
                self.remarks[reason] += 1
                continue
            try:
                lines = self._messages(record) if form == "messages" else self._tokens(record)
            except (OSError, ValueError, LookupError, TypeError, BadInput):
                self.remarks[UNREADABLE] += 1
                continue
            head = {"instance_id": record.instance_id, "rollout_index": record.rollout_index}
            for line in lines:
                self.written += 1
                yield record.log_id, {**head, "outcome": record.outcome.value, "reward": record.reward, **line}
        if not self.written:
            reasons = "; ".join(f"{count:,} {remark}" for remark, count in self.remarks.items())
            raise BadInput(f"run '{self._run.run_id}' has nothing to export. Of its rollouts, {reasons}.")

    def _why_left_out(self, record: Record) -> str | None:
        if not record.has_verdict:
            return NO_VERDICT
        if self._outcomes and record.outcome not in self._outcomes:
            return OTHER_OUTCOME
        return SHORTCUT if not self._include_flagged and SHORTCUT_FLAGS.intersection(record.flags) else None

    def _messages(self, record: Record) -> list[dict[str, Any]]:
        stored = read_conversation(self._log_dir / record.log_id)
        conversation = stored or _from_trajectory(self._load(record, layout.TRAJECTORY))
        if not any(message["role"] == "assistant" for message in conversation.messages):
            self.remarks[NO_REPLY] += 1
            return []
        if not stored:
            self.remarks[REBUILT] += 1
        return [{"messages": list(map(_plain_message, conversation.messages)), "tools": conversation.tools}]

    def _tokens(self, record: Record) -> list[dict[str, Any]]:
        try:
            trajectories = self._load(record, layout.TOKENS)["trajectories"]
        except FileNotFoundError:
            trajectories = []
        self.remarks += Counter([NO_TOKENS] * (not trajectories))
        return [
            {
                "input_ids": each["prompt_ids"] + each["response_ids"],
                "loss_mask": [0] * len(each["prompt_ids"]) + each["response_mask"],
                "logprobs": [0.0] * len(each["prompt_ids"]) + each["response_logprobs"],
                "logprobs_kind": each.get("logprobs_kind", "unknown"),
            }
            for each in trajectories
        ]

    def _load(self, record: Record, name: str) -> Any:
        with open_inside(self._log_dir, record.log_id, name) as file:
            return orjson.loads(file.read())


def _shape(value: Any) -> Hashable:
    """The keys and types of a JSON value, without its content."""
    if isinstance(value, dict):
        return "object", frozenset((key, _shape(each)) for key, each in value.items())
    return ("list", frozenset(map(_shape, value))) if isinstance(value, list) else type(value).__name__


def _plain_message(message: dict[str, Any]) -> dict[str, Any]:
    """With text for content and without a vendor's own keys, so that every line has the same columns."""
    plain = {"role": message["role"], "content": text_of(message.get("content"))}
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        plain["reasoning_content"] = text_of(reasoning)
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [
            _call(each["id"], each["function"]["name"], each["function"]["arguments"]) for each in calls
        ]
    return plain | ({"tool_call_id": message["tool_call_id"]} if message.get("tool_call_id") else {})


def _call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def _from_trajectory(trajectory: dict[str, Any]) -> Conversation:
    messages: list[dict[str, Any]] = []
    for step in trajectory["steps"]:
        if "parent_call" in (step.get("extra") or ()):  # a sub-agent's
            continue
        calls = [
            _call(each["tool_call_id"], each["function_name"], each["arguments"]) for each in step.get("tool_calls", ())
        ]
        role, reasoning = "assistant" if step["source"] == "agent" else step["source"], step.get("reasoning_content")
        messages.append({"role": role, "content": step["message"], "reasoning_content": reasoning, "tool_calls": calls})
        for result in (step.get("observation") or {}).get("results", ()):
            call_id = result.get("source_call_id")
            messages.append(
                {"role": "tool" if call_id else "user", "content": result["content"], "tool_call_id": call_id}
            )
    while messages and messages[-1]["role"] == "tool":  # the model never saw the result of its last call
        messages.pop()
    return Conversation(messages, [])


def _schema(form: str) -> Any:
    import pyarrow as pa

    text = pa.string()
    columns = {"instance_id": text, "rollout_index": pa.int64(), "outcome": text, "reward": pa.float64()}
    if form == "tokens":
        lists = {"input_ids": pa.int32(), "loss_mask": pa.int8(), "logprobs": pa.float64()}
        return pa.schema(columns | {name: pa.list_(kind) for name, kind in lists.items()} | {"logprobs_kind": text})
    call = pa.struct({"id": text, "type": text, "function": pa.struct({"name": text, "arguments": text})})
    message = dict.fromkeys(("role", "content", "reasoning_content", "tool_call_id"), text) | {
        "tool_calls": pa.list_(call)
    }
    return pa.schema(columns | {"messages": pa.list_(pa.struct(message)), "tools": text})
