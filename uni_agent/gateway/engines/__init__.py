"""The interface to an inference engine: it takes token ids, and streams back ids and logprobs."""

from __future__ import annotations

from array import array
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

import orjson

from uni_agent import plugins
from uni_agent.errors import BadInput
from uni_agent.gateway.logprobs import LogprobsKind

if TYPE_CHECKING:
    from uni_agent.gateway.settings import Settings

BUILTIN = {
    "vllm": "uni_agent.gateway.engines.vllm:VllmEngine",
    "sglang": "uni_agent.gateway.engines.sglang:SglangEngine",
    "cpu": "uni_agent.gateway.engines.cpu:CpuEngine",
}


class EngineError(Exception):
    """The engine gave no usable reply. The client gets `status`."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class Overflow(Exception):
    """The engine refused the prompt as too long. `limit` is the number of tokens that it allows, if it said so."""

    def __init__(self, message: str = "", limit: int | None = None) -> None:
        super().__init__(message)
        self.limit = limit


@dataclass(slots=True)
class Segment:
    """A sequence of tokens that never changes, so its JSON is computed once and cached."""

    ids: array[int]
    _json: bytes | None = None

    def json(self) -> bytes:
        if self._json is None:
            self._json = orjson.dumps(self.ids.tolist())[1:-1]
        return self._json


@dataclass(slots=True)
class Prompt:
    segments: Sequence[Segment]
    _length: int = field(init=False)

    def __post_init__(self) -> None:
        self._length = sum([len(segment.ids) for segment in self.segments])

    @classmethod
    def of(cls, ids: Iterable[int]) -> Prompt:
        return cls([Segment(array("I", ids))])

    def __len__(self) -> int:
        return self._length

    def tolist(self) -> list[int]:
        ids = array("I")
        for segment in self.segments:
            ids += segment.ids
        return ids.tolist()

    def json(self, key: str, others: Mapping[str, Any]) -> bytes:
        """A JSON object of `others`, which must not be empty, and the ids under `key`."""
        parts = [segment._json or segment.json() for segment in self.segments if segment.ids]
        parts[0] = b'%b,"%b":[%b' % (orjson.dumps(others)[:-1], key.encode(), parts[0])
        parts[-1] += b"]}"
        return b",".join(parts)


@dataclass(slots=True)
class Generation:
    """One request to an engine: the prompt's token ids, and how to sample."""

    session: str  # for sticky routing: generations of one session mostly share a prefix
    prompt: Prompt
    max_tokens: int
    sampling: Mapping[str, Any] = field(default_factory=dict)  # temperature, top_p and so on, by vLLM's names
    stop_ids: Sequence[int] = ()
    stream: bool = False  # whether anyone is waiting for the tokens one by one
    replica: str | None = None  # the one that the session's owner has chosen, if any


@dataclass(slots=True)
class Output:
    """The tokens since the last output, a stop token included. The last output, which may be the only one, has
    `finish`."""

    ids: Sequence[int]
    logprobs: Sequence[float] | None
    finish: Literal["stop", "length", "abort"] | None = None
    min_global_steps: int | None = None
    max_global_steps: int | None = None
    routed_experts: Any = None  # on the last output: an array with one row for each token, the prompt's included
    logprobs_kind: LogprobsKind | None = None  # on the last output, if it is not the engine's
    cached_tokens: int | None = None  # on any output: how many of the prompt's tokens were in the prefix cache


class Engine(Protocol):
    """An inference engine that takes and returns token ids. A subclass has to define only `generate`."""

    max_model_len: int | None = None
    logprobs_kind: LogprobsKind = "unknown"

    def generate(self, generation: Generation) -> AsyncGenerator[Output, None]:
        """An async generator. It is cancelled or closed when the client hangs up, and should then abort, if it can.
        Raises Overflow or EngineError."""

    @classmethod
    def from_settings(cls, settings: Settings) -> Engine:
        """For `--engine`. Checks the settings, and leaves slow work to `start`."""
        return cls()

    async def start(self) -> None:
        return None

    async def healthy(self) -> bool:
        return True

    def release(self, session: str) -> None:
        """The session has ended."""
        return

    async def close(self) -> None:
        return None


def engine_class(name: str) -> type[Engine]:
    try:
        found: type[Engine] = plugins.load("engines", name, BUILTIN)
    except BadInput as error:
        raise BadInput(f"--engine: {error}") from error
    if not hasattr(found, "from_settings"):
        raise BadInput(f"The engine {name} must be a subclass of uni_agent.gateway.Engine.")
    return found
