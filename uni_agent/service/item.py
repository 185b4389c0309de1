"""The values that pass between the service and the process that runs an attempt. All of them can be pickled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypedDict

from uni_agent.config import RolloutConfig
from uni_agent.config.resolve import LONGEST_LIFETIME
from uni_agent.errors import Fault
from uni_agent.model import Endpoint
from uni_agent.results.record import Record
from uni_agent.results.recorder import Recorder
from uni_agent.results.saved_work import SavedWork
from uni_agent.sandbox import SandboxSpec
from uni_agent.usage import Usage

MAX_HELD = 3600  # seconds


class Identity(TypedDict):
    id: str
    instance_id: str
    index: int


@dataclass(frozen=True)
class Item:
    """One rollout, as it is submitted to the service."""

    config: RolloutConfig
    uid: str  # of its row
    rollout_index: int
    log_id: str  # names its log folder, and must differ from that of every other rollout in flight
    log_dir: Path | None = None
    earlier: Record | None = None  # how it ended in an earlier launch of the run, which was with an error
    earlier_usage: Usage = field(default_factory=Usage)  # in those launches, also if they cut it off
    saved: SavedWork | None = None  # if set, no agent runs, and this is graded
    keep_work: bool = False  # return the conversation, tokens and patch, besides writing them to the log folder
    session_limits: Mapping[str, Any] = field(default_factory=dict)  # further SessionOptions of the gateway

    @property
    def folder(self) -> Path | None:
        return self.log_dir / self.log_id if self.log_dir else None

    @property
    def identity(self) -> Identity:
        """The fields by which an event names this rollout."""
        return {"id": self.log_id, "instance_id": self.config.instance_id, "index": self.rollout_index}

    @property
    def max_held(self) -> float:
        """The most seconds for which the scheduler may hold one attempt once its sandbox is ready."""
        return min(MAX_HELD, self.config.sandbox.lifetime / 4)

    def new_record(self, attempt: int) -> Record:
        config, attempts = self.config, attempt + (self.earlier.attempts if self.earlier else 0)
        return Record(
            self.uid, config.instance_id, self.rollout_index, self.log_id, attempts=attempts, repo=config.repo
        )


class Session(Protocol):
    """A gateway session: an endpoint that serves one attempt and records its tokens."""

    @property
    def endpoint(self) -> Endpoint: ...

    async def finish(self, recorder: Recorder) -> list[Any]:
        """End it, save its trajectories with the attempt's files, and return them. Called before grading."""

    async def move(self, replica: str) -> None:
        """Send its next requests to this replica. Never raises."""

    async def drop(self) -> None:
        """End it and keep nothing. Never raises."""


class SessionSource(Protocol):
    """Opens sessions. It is sent with each attempt to the process that runs it."""

    async def open(self, config: RolloutConfig, limits: Mapping[str, Any]) -> Session: ...


@dataclass(frozen=True)
class Attempt:
    """One try at a rollout, as it is given to an executor."""

    item: Item
    number: int  # from 1, in this launch
    grading_tries: int
    sessions: SessionSource | None = None  # None: the agent calls the endpoint in its config
    usage: Usage = field(default_factory=Usage)  # of the attempts before this one
    scheduled: bool = False  # its agent starts only when a Decision admits it
    held_seconds: float = 0  # for which the scheduler kept its sandbox from starting

    @property
    def sandbox(self) -> SandboxSpec:
        """The agent's sandbox. Its lifetime is extended by the longest hold, so that holding cannot make it expire."""
        spec = self.item.config.sandbox
        lifetime = min(spec.lifetime + self.item.max_held, LONGEST_LIFETIME)
        return replace(spec, lifetime=lifetime) if self.scheduled and lifetime > spec.lifetime else spec


@dataclass(frozen=True)
class Decision:
    """What the scheduler allows an attempt. It holds until the next decision, and never stops a request in flight."""

    may_call_model: bool
    replica: str  # as SessionOptions.replica of the gateway


@dataclass
class Work:
    """What the agent produced."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    trajectories: list[Any] = field(default_factory=list)
    patch: bytes | None = None
    answer: str = ""


@dataclass(frozen=True)
class Result:
    """How an attempt or a rollout ended. `fault` is set if the outcome is `error`."""

    record: Record
    fault: Fault | None = None
    work: Work = field(default_factory=Work, repr=False)  # empty unless the item has `keep_work`
