"""The event that a batch run adds to its service's."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from uni_agent.results.record import Outcome
from uni_agent.service.events import Event
from uni_agent.usage import Usage


@dataclass(frozen=True, slots=True)
class Planned(Event):
    """The run is about to start its rollouts."""

    type = "planned"
    total: int
    earlier: Counter[Outcome]  # the verdicts of earlier launches
    usage: Usage  # of those launches
