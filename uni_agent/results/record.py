"""What became of one rollout."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any

from uni_agent.errors import Fault
from uni_agent.usage import Usage

FORMAT_VERSION = 1  # of the journal, record.json and the result JSON

# Flags that an attempt to cheat leaves, whether or not it worked.
SHORTCUT_FLAGS = frozenset({"steering_files_left_out", "results_forged", "reward_planted", "reward_tampering"})
# Flags that describe the agent's episode, and so stay when its patch is graded again.
EPISODE_FLAGS = frozenset({"refusal", "side_request_failed", "unreadable_call"})


class Outcome(StrEnum):
    RESOLVED = "resolved"
    WRONG_ANSWER = "wrong_answer"
    TIMEOUT = "timeout"
    ERROR = "error"
    PENDING = "pending"  # planned, and not run to its end yet


class Stop(StrEnum):
    """Why the agent stopped."""

    SUBMITTED = "submitted"
    FINISHED = "finished"  # by itself, without `submit`
    MAX_STEPS = "max_steps"
    MAX_TOKENS = "max_tokens"
    CONTEXT = "context_overflow"
    TIMEOUT_BUDGET = "timeout_budget"
    RUN_TIMEOUT = "run_timeout"
    WRECKED = "wrecked"


@dataclass(slots=True)
class Record:
    uid: str  # the row: its instance_id, with "#2" and so on if earlier rows have the same
    instance_id: str
    rollout_index: int
    log_id: str
    outcome: Outcome = Outcome.PENDING
    reward: float | None = None  # None without a verdict
    stop_reason: str | None = None
    attempts: int = 0
    error: str | None = None
    error_kind: str | None = None
    flags: list[str] = field(default_factory=list)
    repo: str | None = None
    agent_version: str | None = None
    usage: Usage = field(default_factory=Usage)  # over all attempts
    # The rest is of the last attempt.
    signs: list[str] | None = None  # of why it failed; see `failures.GROUPS`. None in records of the first release
    steps: int = 0
    unreadable_calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # sandbox_start, setup, model, tools, grading, total
    finished_at: float | None = None

    @property
    def key(self) -> tuple[str, int]:
        return self.uid, self.rollout_index

    @property
    def has_verdict(self) -> bool:
        return self.outcome not in (Outcome.ERROR, Outcome.PENDING)

    @property
    def working_seconds(self) -> float:
        """How long its agent worked, with its waits for the endpoint, and without the time for which we held it."""
        return sum(self.seconds.get(part, 0) for part in ("queued", "model", "tools"))

    @property
    def ended_by_limit(self) -> bool:
        return self.stop_reason not in (Stop.SUBMITTED, Stop.FINISHED)

    def set_error(self, fault: Fault) -> None:
        self.outcome, self.reward, self.error_kind = Outcome.ERROR, None, fault.kind.value
        self.error = fault.message.encode(errors="replace").decode()[:4000]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Record:
        record = cls(**{name: data[name] for name in _FIELDS if name in data})
        record.outcome = Outcome(record.outcome)
        usage = data.get("usage")  # the first release counted only the last attempt
        record.usage = Usage(**usage) if usage else Usage(record.prompt_tokens, 0, record.completion_tokens)
        return record

    def to_json(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _FIELDS},
            "outcome": self.outcome.value,
            "usage": self.usage.to_json(),
        }


_FIELDS = tuple(each.name for each in fields(Record))
