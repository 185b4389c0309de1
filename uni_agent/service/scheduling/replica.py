"""The scheduler's picture of rollouts, and of how much of a replica's KV cache they take."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from uni_agent.service.scheduling.history import HORIZONS, Survival


class State(Enum):
    QUEUED = auto()  # it has no sandbox yet
    STARTING = auto()  # its sandbox is being set up
    HELD = auto()  # it may not call the model, and its context does not count against any cache
    ADMITTED = auto()


@dataclass(eq=False, slots=True)
class Entry:
    """One attempt. Its context is a prefix that others share, then its row's prompt, then its own turns."""

    id: str
    row: Hashable  # equal for rollouts with the same first prompt
    prefix: Hashable  # equal for rollouts with the same system prompt and tools
    prefix_tokens: int
    row_tokens: int
    rank: float  # the lowest goes first
    max_held: float = 3600  # seconds in all. It then runs whether it fits or not
    can_hold: bool = True  # between turns. If not, its turns are not reported either
    own_tokens: int = 0
    side_tokens: int = 0  # by which another conversation of its, such as a sub-agent's, is larger than the main one
    turns: int = 0
    state: State = State.QUEUED
    replica: Replica | None = None
    in_tools: bool = False
    since: float = 0  # when it began to do what it does now
    held_seconds: float = 0  # for which it has wanted the model and been held, up to `since`
    admitted_at: float | None = None  # for the first time

    @property
    def tokens(self) -> int:
        return self.prefix_tokens + self.row_tokens + self.own_tokens


@dataclass(eq=False)
class Replica:
    name: str
    capacity: int  # in tokens
    up: bool = True
    admitted: dict[str, Entry] = field(default_factory=dict)


class Load:
    """The tokens that a replica's admitted rollouts are expected to take, at each of `HORIZONS` turns from now.

    A part that rollouts share is counted once.
    """

    def __init__(self, replica: Replica, turn_tokens: float, survival: Survival) -> None:
        self.tokens = [0.0] * len(HORIZONS)
        self._growth = [turn_tokens * turns for turns in HORIZONS]
        self._survival = survival
        self._users = Counter[Hashable]()  # of each shared part
        for entry in replica.admitted.values():
            self.add(entry)

    @property
    def next_turn(self) -> float:
        return self.tokens[0]

    @property
    def peak(self) -> float:
        return max(self.tokens)

    def has_row(self, entry: Entry) -> bool:
        return self._users[entry.row] > 0

    def cost(self, entry: Entry) -> list[float]:
        """What admitting it would add at each horizon."""
        size = entry.own_tokens + entry.side_tokens + (0 if self._users[entry.row] else entry.row_tokens)
        prefix = 0 if self._users[entry.prefix] else entry.prefix_tokens
        chances = self._survival.chances(entry.turns)
        return [prefix + (size + growth) * chance for growth, chance in zip(self._growth, chances, strict=True)]

    def peak_with(self, entry: Entry) -> float:
        return float(max(map(operator.add, self.tokens, self.cost(entry))))

    def add(self, entry: Entry) -> None:
        self.tokens = list(map(operator.add, self.tokens, self.cost(entry)))
        self._users[entry.row] += 1
        self._users[entry.prefix] += 1

    def remove(self, entry: Entry) -> None:
        self._users[entry.row] -= 1
        self._users[entry.prefix] -= 1
        self.tokens = list(map(operator.sub, self.tokens, self.cost(entry)))
