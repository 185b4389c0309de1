"""What each rollout in flight is doing, kept up to date from the events."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from uni_agent.service import events


@dataclass(slots=True)
class _Running:
    instance_id: str | None
    index: int | None
    started: float
    since: float
    phase: str = "waiting"  # for the scheduler to let its sandbox start, or for its next attempt
    steps: int = 0


class Activity:
    def __init__(self) -> None:
        self.running: dict[str | None, _Running] = {}  # by the rollout's id

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Started):
            self.running[event.id] = _Running(event.instance_id, event.index, now := time.monotonic(), now)
        elif rollout := self.running.get(event.id):
            match event:
                case events.Phase(phase):
                    rollout.phase, rollout.since = phase, time.monotonic()
                case events.Step(number):
                    rollout.steps = number
                case events.Retried():
                    rollout.phase, rollout.since, rollout.steps = "waiting", time.monotonic(), 0
                case events.Finished() | events.Cancelled():
                    del self.running[event.id]

    def snapshot(self) -> list[dict[str, Any]]:
        """`seconds` is the time in the present phase, and `total_seconds` the time since the rollout started."""
        now = time.monotonic()
        return [
            {
                "instance_id": each.instance_id,
                "rollout_index": each.index,
                "phase": each.phase,
                "seconds": round(now - each.since, 1),
                "total_seconds": round(now - each.started, 1),
                "steps": each.steps,
            }
            for each in self.running.values()
        ]
