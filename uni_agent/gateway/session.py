"""A session is a tree of turns. A request's messages say which turn it continues, and each leaf ends a trajectory."""

from __future__ import annotations

import asyncio
import itertools
import secrets
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import orjson

from uni_agent.gateway.conversation import Message, Request
from uni_agent.gateway.engines import Segment
from uni_agent.gateway.logprobs import LogprobsKind, common_kind
from uni_agent.gateway.settings import SessionOptions

if TYPE_CHECKING:
    from uni_agent.gateway.history import LastRequest

_clock = itertools.count(1)
_EMPTY_TEXTS = ("", "(nocontent)")  # Claude Code writes the second for an empty reply


class Trajectory(TypedDict):
    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    response_logprobs: list[float]
    logprobs_kind: LogprobsKind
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
class Fingerprint:
    """Identifies a reply when a client sends it back, even rewritten. It holds hashes and call ids, and no text."""

    call_ids: tuple[str, ...]
    content: int
    reasoning: int

    @classmethod
    def of(cls, reply: Message) -> Fingerprint:
        return cls(tuple(call.id for call in reply.calls), _content_hash(reply), hash(reply.reasoning.strip()))


def _content_hash(reply: Message) -> int:
    """A hash of a reply's text and tool calls that ignores white space, reasoning and the order of keys."""
    text = "".join(reply.text.rpartition("</think>")[2].split())
    calls = [(call.name, orjson.dumps(call.parsed(), option=orjson.OPT_SORT_KEYS)) for call in reply.calls]
    return hash(("" if text in _EMPTY_TEXTS else text, *calls))


_EMPTY_REPLY = _content_hash(Message("assistant"))


@dataclass(slots=True, eq=False)
class Turn:
    parent: Turn | None
    key: int  # a hash of the messages between the parent's reply and this one
    given: Segment  # the tokens that those messages added
    sampled: Segment
    logprobs: array[float]
    logprobs_kind: LogprobsKind
    fingerprint: Fingerprint
    steps: tuple[int, int] | None = None  # the oldest and newest weights that sampled it
    routed_experts: Any = None
    children: dict[int, list[Turn]] = field(default_factory=dict)
    used: int = 0
    pending_requests: int = 0  # requests in flight that continue it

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
class Position:
    """A request continues `turn`, if any. Its messages from index `start` on are new, and `key` is their hash."""

    turn: Turn | None
    start: int
    key: int
    mismatches: int = 0  # earlier replies that the client sent back with different reasoning

    def rank(self) -> tuple[int, int, bool, int]:
        turn = self.turn
        return (
            self.start,
            -self.mismatches,
            not (turn and (turn.children or turn.pending_requests)),
            turn.used if turn else 0,
        )


class Session:
    def __init__(self, options: SessionOptions) -> None:
        self.id = secrets.token_hex(16)
        self.key = "sk-" + secrets.token_urlsafe(32)
        self.options = options
        self.replica = options.replica
        self.last_seen = time.monotonic()
        self.requests: set[asyncio.Task[Any]] = set()
        self.closed = False
        self.last_request: LastRequest | None = None
        self._roots: dict[int, list[Turn]] = {}

    def locate(self, request: Request) -> Position:
        """Find the turn that a request continues. Identical replies can give several candidates; the best one wins."""
        kwargs = {key: value for key, value in request.template_kwargs.items() if key != "enable_thinking"}
        root = Position(None, 0, hash(orjson.dumps([request.tools, kwargs], option=orjson.OPT_SORT_KEYS)))
        return self._follow([root], request.messages, 0)

    def locate_after(self, earlier: Position, request: Request) -> Position | None:
        """Locate a request that holds only the messages which came after an earlier request's. None if they do not
        begin with a reply to that one."""
        first = request.instructions
        reply = request.messages[first]
        known = self._match_reply([earlier], reply, first) if reply.role == "assistant" else []
        return self._follow(known, request.messages, first + 1) if known else None

    def _follow(self, positions: list[Position], messages: list[Message], first: int) -> Position:
        for index, message in enumerate(messages[first:], first):
            if message.role == "assistant":
                if known := self._match_reply(positions, message, index):
                    positions = known
                    continue
                message_hash = _content_hash(message)
            else:
                message_hash = hash((message.role, message.text.strip()))
            for position in tuple(positions):  # clients drop an empty reply from their history
                for turn in self._children(position.turn).get(position.key, ()):
                    if turn.fingerprint.content == _EMPTY_REPLY:
                        positions.append(Position(turn, index, 0, position.mismatches))
            for position in positions:
                position.key = hash((position.key, message_hash))
        return max(positions, key=Position.rank)

    def _match_reply(self, positions: list[Position], reply: Message, index: int) -> list[Position]:
        candidates = [
            (position, turn) for position in positions for turn in self._children(position.turn).get(position.key, ())
        ]
        for call in reply.calls:
            for position, turn in candidates:
                if call.id in turn.fingerprint.call_ids:
                    return [Position(turn, index + 1, 0, position.mismatches)]
        if not candidates:
            return []
        seen = Fingerprint.of(reply)
        return [
            Position(
                turn,
                index + 1,
                0,
                position.mismatches + bool(reply.reasoning and turn.fingerprint.reasoning != seen.reasoning),
            )
            for position, turn in candidates
            if turn.fingerprint.content == seen.content
        ]

    def _children(self, turn: Turn | None) -> dict[int, list[Turn]]:
        return turn.children if turn else self._roots

    def add(self, turn: Turn) -> None:
        self._children(turn.parent).setdefault(turn.key, []).append(turn)
        turn.touch()

    def remove(self, turn: Turn) -> None:
        self.last_request = None
        siblings = self._children(turn.parent)
        siblings[turn.key].remove(turn)
        if not siblings[turn.key]:
            del siblings[turn.key]

    def close(self) -> None:
        self.closed, self.last_request = True, None
        for request in self.requests:
            request.cancel()
        for turn in list(self._turns()):  # break the reference cycles, so that the memory is freed at once
            turn.children.clear()
        self._roots.clear()

    def _turns(self) -> Iterator[Turn]:
        waiting = [self._roots]
        while waiting:
            for turn in itertools.chain.from_iterable(waiting.pop().values()):
                waiting.append(turn.children)
                yield turn

    def trajectories(self) -> list[Trajectory]:
        """The trajectories in order of last use. A turn that several share has mask 1 only in the last of them."""
        leaves = sorted((turn for turn in self._turns() if not turn.children), key=lambda turn: -turn.used)
        counted: set[Turn] = set()
        return [_trajectory(leaf.path(), counted) for leaf in leaves][::-1]


def _trajectory(turns: Sequence[Turn], counted: set[Turn]) -> Trajectory:
    ids: list[int] = []
    mask: list[int] = []
    logprobs: list[float] = []
    steps: list[int] = []
    kinds: list[LogprobsKind] = []
    for turn in turns:
        if turn.parent:
            ids += turn.given.ids
        if turn in counted:
            ids += turn.sampled.ids
            continue
        counted.add(turn)
        context = len(ids) - len(mask)
        ids += turn.sampled.ids
        mask += [0] * context + [1] * len(turn.sampled.ids)
        logprobs += [0.0] * context + turn.logprobs.tolist()
        steps += turn.steps or ()
        kinds.append(turn.logprobs_kind)
    trajectory = Trajectory(
        prompt_ids=turns[0].given.ids.tolist(),
        response_ids=ids,
        response_mask=mask,
        response_logprobs=logprobs,
        logprobs_kind=common_kind(kinds),
        num_turns=len(turns),
    )
    if steps:
        trajectory["min_global_steps"], trajectory["max_global_steps"] = min(steps), max(steps)
    if turns[-1].routed_experts is not None:
        trajectory["routed_experts"] = turns[-1].routed_experts
    return trajectory
