"""What a service reports while it works. Progress, the journal and a user's `on_event` all read these."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from uni_agent.errors import Fault
from uni_agent.model.gate import EndpointChange
from uni_agent.results.record import Record
from uni_agent.usage import Usage

PhaseName = Literal["setup", "ready", "held", "model", "tools", "grading"]


@dataclass(frozen=True, slots=True)
class Event:
    type: ClassVar[str]

    # The rollout that the event is about. All three are None for an event about the service as a whole.
    id: str | None = field(default=None, kw_only=True)  # unique in the service; the name of the rollout's log folder
    instance_id: str | None = field(default=None, kw_only=True)
    index: int | None = field(default=None, kw_only=True)


Publish = Callable[[Event], None]


@dataclass(frozen=True, slots=True)
class Started(Event):
    """The rollout has a place under the concurrency limit. `Finished` or `Cancelled` will follow."""

    type = "started"


@dataclass(frozen=True, slots=True)
class Phase(Event):
    """The attempt has moved on. `ready` means that its sandbox is set up, and the agent is about to start."""

    type = "phase"
    phase: PhaseName


@dataclass(frozen=True, slots=True)
class Replied(Event):
    """The model has answered one request."""

    type = "replied"
    usage: Usage
    main: bool = True  # False for a request outside the agent's main conversation, such as a sub-agent's


@dataclass(frozen=True, slots=True)
class Step(Event):
    """The agent has recorded a step."""

    type = "step"
    number: int  # from 1, in each attempt


@dataclass(frozen=True, slots=True)
class Retried(Event):
    """An attempt ended in a fault, and another will follow."""

    type = "retried"
    fault: Fault


@dataclass(frozen=True, slots=True)
class Finished(Event):
    type = "finished"
    record: Record
    fault: Fault | None  # set if the outcome is `error`


@dataclass(frozen=True, slots=True)
class Cancelled(Event):
    type = "cancelled"
    usage: Usage  # of all its attempts


@dataclass(frozen=True, slots=True)
class EndpointChanged(Event):
    """A model endpoint has asked us to slow down, has gone down, or is back."""

    type = "endpoint"
    change: EndpointChange


@dataclass(frozen=True, slots=True)
class CacheHits(Event):
    """Prompt tokens that an engine has looked up in its prefix cache since it was last asked, for any client."""

    type = "cache"
    hits: int
    queries: int


@dataclass(frozen=True, slots=True)
class WorkersChanged(Event):
    """A Ray worker was lost, or has been replaced."""

    type = "workers"
    ready: int
    wanted: int
