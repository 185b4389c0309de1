"""A session is a tree of turns. A request is placed in it by its messages; each leaf ends a trajectory."""

from __future__ import annotations

import asyncio
import itertools
import secrets
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import orjson

from uni_agent.gateway.conversation import Message, Request
from uni_agent.gateway.engines import Segment
from uni_agent.gateway.settings import SessionOptions

_clock = itertools.count(1)
_SAID_NOTHING = ("", "(nocontent)")  # Claude Code writes the second for an empty reply


class Trajectory(TypedDict):
    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    response_logprobs: list[float]
    num_turns: int
    min_global_steps: NotRequired[int]
    max_global_steps: NotRequired[int]
    routed_experts: NotRequired[Any]


@dataclass(frozen=True)
class Grant:
    """What an agent needs to use a session."""

    session_id: str
    base_url: str
    api_key: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Likeness:
    """Enough of a reply to know it again after a client has rewritten it. No text is kept."""

    call_ids: tuple[str, ...]
    gist: int
    reasoning: int

    @classmethod
    def of(cls, reply: Message) -> Likeness:
        return cls(tuple(call.id for call in reply.calls), _gist(reply), hash(reply.reasoning.strip()))


def _gist(reply: Message) -> int:
    """A hash of what a reply said and called, without its spacing, its thinking or the order of keys."""
    text = "".join(reply.text.rpartition("</think>")[2].split())
    calls = [(call.name, orjson.dumps(call.parsed(), option=orjson.OPT_SORT_KEYS)) for call in reply.calls]
    return hash(("" if text in _SAID_NOTHING else text, *calls))


_SILENCE = _gist(Message("assistant"))


@dataclass(slots=True, eq=False)
class Turn:
    parent: Turn | None
    key: int  # a hash of the messages between the parent's reply and this one
    given: Segment  # the tokens that those messages added
    sampled: Segment
    logprobs: array[float]
    likeness: Likeness
    steps: tuple[int, int] | None = None  # the oldest and newest weights that sampled it
    routed_experts: Any = None
    children: dict[int, list[Turn]] = field(default_factory=dict)
    used: int = 0
    askers: int = 0  # requests in flight that continue it

    def path(self) -> list[Turn]:
        turns: list[Turn] = []
        turn: Turn | None = self
        while turn:
            turns.append(turn)
            turn = turn.parent
        return turns[::-1]

    def touch(self) -> None:
        self.used = next(_clock)


@dataclass(slots=True)
class Place:
    """Where a request stands: it continues `turn`, if any, with its messages from `start` on, whose hash is `key`."""

    turn: Turn | None
    start: int
    key: int
    doubts: int = 0  # replies on the way that came back with other reasoning than they had

    def rank(self) -> tuple[int, int, bool, int]:
        turn = self.turn
        return self.start, -self.doubts, not (turn and (turn.children or turn.askers)), turn.used if turn else 0


class Session:
    def __init__(self, options: SessionOptions) -> None:
        self.id = secrets.token_hex(16)
        self.key = "sk-" + secrets.token_urlsafe(32)
        self.options = options
        self.last_seen = time.monotonic()
        self.requests: set[asyncio.Task[Any]] = set()
        self.closed = False
        self._roots: dict[int, list[Turn]] = {}

    def locate(self, request: Request) -> Place:
        """Follow the request's messages down the tree. Equal replies can leave several ways open for a while."""
        kwargs = {key: value for key, value in request.template_kwargs.items() if key != "enable_thinking"}
        places = [Place(None, 0, hash(orjson.dumps([request.tools, kwargs], option=orjson.OPT_SORT_KEYS)))]
        for index, message in enumerate(request.messages):
            if message.role == "assistant":
                if known := self._recognise(places, message, index):
                    places = known
                    continue
                mark = _gist(message)
            else:
                mark = hash((message.role, message.text.strip()))
            for place in tuple(places):  # clients drop an empty reply from their history
                for turn in self._below(place.turn).get(place.key, ()):
                    if turn.likeness.gist == _SILENCE:
                        places.append(Place(turn, index, 0, place.doubts))
            for place in places:
                place.key = hash((place.key, mark))
        return max(places, key=Place.rank)

    def _recognise(self, places: list[Place], reply: Message, index: int) -> list[Place]:
        asked = [(place, turn) for place in places for turn in self._below(place.turn).get(place.key, ())]
        for call in reply.calls:
            for place, turn in asked:
                if call.id in turn.likeness.call_ids:
                    return [Place(turn, index + 1, 0, place.doubts)]
        if not asked:
            return []
        seen = Likeness.of(reply)
        return [
            Place(
                turn, index + 1, 0, place.doubts + bool(reply.reasoning and turn.likeness.reasoning != seen.reasoning)
            )
            for place, turn in asked
            if turn.likeness.gist == seen.gist
        ]

    def _below(self, turn: Turn | None) -> dict[int, list[Turn]]:
        return turn.children if turn else self._roots

    def add(self, turn: Turn) -> None:
        self._below(turn.parent).setdefault(turn.key, []).append(turn)
        turn.touch()

    def remove(self, turn: Turn) -> None:
        siblings = self._below(turn.parent)
        siblings[turn.key].remove(turn)
        if not siblings[turn.key]:
            del siblings[turn.key]

    def close(self) -> None:
        self.closed = True
        for request in self.requests:
            request.cancel()
        for turn in list(self._turns()):  # parents and children refer to each other; parted, they are freed at once
            turn.children.clear()
        self._roots.clear()

    def _turns(self) -> Iterator[Turn]:
        waiting = [self._roots]
        while waiting:
            for turn in itertools.chain.from_iterable(waiting.pop().values()):
                waiting.append(turn.children)
                yield turn

    def trajectories(self) -> list[Trajectory]:
        """In order of last use. A turn that several share has mask 1 in the last of them."""
        leaves = sorted((turn for turn in self._turns() if not turn.children), key=lambda turn: -turn.used)
        credited: set[Turn] = set()
        return [_trajectory(leaf.path(), credited) for leaf in leaves][::-1]


def _trajectory(turns: Sequence[Turn], credited: set[Turn]) -> Trajectory:
    ids: list[int] = []
    mask: list[int] = []
    logprobs: list[float] = []
    steps: list[int] = []
    for turn in turns:
        if turn.parent:
            ids += turn.given.ids
        if turn in credited:
            ids += turn.sampled.ids
            continue
        credited.add(turn)
        context = len(ids) - len(mask)
        ids += turn.sampled.ids
        mask += [0] * context + [1] * len(turn.sampled.ids)
        logprobs += [0.0] * context + turn.logprobs.tolist()
        steps += turn.steps or ()
    trajectory = Trajectory(
        prompt_ids=turns[0].given.ids.tolist(),
        response_ids=ids,
        response_mask=mask,
        response_logprobs=logprobs,
        num_turns=len(turns),
    )
    if steps:
        trajectory["min_global_steps"], trajectory["max_global_steps"] = min(steps), max(steps)
    if turns[-1].routed_experts is not None:
        trajectory["routed_experts"] = turns[-1].routed_experts
    return trajectory
