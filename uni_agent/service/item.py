"""What passes between the core and whoever runs an attempt. All of it can be pickled."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from uni_agent.config import RolloutConfig
from uni_agent.errors import Fault
from uni_agent.model import Endpoint, ModelPool
from uni_agent.results.record import Record
from uni_agent.results.recorder import Recorder


@dataclass(frozen=True)
class SavedWork:
    """An agent's finished work, of which only the grading is left."""

    record: Record
    patch: bytes


@dataclass(frozen=True)
class Item:
    """One rollout, under a key that the caller chose."""

    config: RolloutConfig
    uid: str
    rollout_index: int
    log_id: str
    log_dir: Path | None = None
    earlier_attempts: int = 0  # made by earlier launches of the run
    saved: SavedWork | None = None
    keep_tokens: bool = False  # return the session's trajectories, besides writing them

    @property
    def folder(self) -> Path | None:
        return self.log_dir / self.log_id if self.log_dir else None

    def new_record(self, attempt: int) -> Record:
        config, attempts = self.config, self.earlier_attempts + attempt
        return Record(
            self.uid, config.instance_id, self.rollout_index, self.log_id, attempts=attempts, repo=config.repo
        )


class Session(Protocol):
    """One attempt's own endpoint."""

    @property
    def endpoint(self) -> Endpoint: ...

    async def finish(self, recorder: Recorder) -> dict[str, Any]:
        """End it, save its trajectories with the attempt's files, and return them. Called before grading."""

    async def drop(self) -> None:
        """End it and keep nothing. Never raises."""


class SessionSource(Protocol):
    """It travels with each attempt to the process that runs it."""

    async def open(self, config: RolloutConfig, pool: ModelPool) -> Session: ...


@dataclass(frozen=True)
class Attempt:
    item: Item
    number: int  # from 1, in this launch
    grading_tries: int
    sessions: SessionSource | None = None  # None: the config's own endpoint
    endpoint_proven: bool = False  # it has answered in this launch, though perhaps in another process


@dataclass(frozen=True)
class Result:
    record: Record
    fault: Fault | None = None
    tokens: dict[str, Any] | None = field(default=None, repr=False)


class Executor(Protocol):
    """Where attempts run."""

    async def run(self, attempt: Attempt) -> Result:
        """A lost worker raises a Fault. When cancelled, it returns only after the sandbox has stopped."""
