"""A finished rollout, as `Service` returns it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from uni_agent.service.item import Result


@dataclass(frozen=True)
class Rollout:
    """The result of one rollout: its outcome, conversation, patch and exact tokens."""

    instance_id: str
    index: int  # which of the row's rollouts
    outcome: str  # resolved, wrong_answer, timeout or error
    reward: float | None  # None for an error
    record: dict[str, Any] = field(repr=False)  # as its entry in a result JSON
    # The conversation as the model last saw it, plus its last reply, and the tool schemas, in OpenAI's chat form.
    messages: list[dict[str, Any]] = field(repr=False)
    tools: list[dict[str, Any]] = field(repr=False)
    trajectories: list[dict[str, Any]] = field(repr=False)  # the exact tokens; empty without a gateway
    patch: bytes | None = field(repr=False)
    answer: str = field(repr=False)

    @classmethod
    def of(cls, result: Result) -> Rollout:
        record = result.record
        return cls(
            *(record.instance_id, record.rollout_index, record.outcome.value, record.reward),
            record=record.to_json(),
            **vars(result.work),
        )
