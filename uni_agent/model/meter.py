"""Counts what one attempt's model calls have used, and where their time went."""

from __future__ import annotations

from dataclasses import dataclass, field

from uni_agent.model.clock import Clock
from uni_agent.model.supervisor import Supervisor
from uni_agent.usage import Usage

# A longer silence between two tokens is a stall of the server. Only this much of it is counted as writing.
LONGEST_GAP = 2.0


@dataclass
class Meter:
    supervisor: Supervisor
    usage: Usage = field(default_factory=Usage)
    held: float = 0  # seconds in which the service held a request back
    queued: float = 0  # seconds of waiting for the endpoint: for tokens, and in back-offs and outages
    unreadable_calls: int = 0
    flags: list[str] = field(default_factory=list)  # for the rollout's record

    def add(self, usage: Usage, *, main: bool = True) -> None:
        self.usage += usage
        self.supervisor.replied(usage, main=main)

    def flag(self, name: str) -> None:
        if name not in self.flags:
            self.flags.append(name)


class Writing:
    """The time for which the model writes one reply. It is charged to the agent's clock as the tokens arrive."""

    def __init__(self, clock: Clock) -> None:
        self.seconds = 0.0
        self._clock = clock

    def begin(self) -> float:
        """A request goes out. Returns the time."""
        self._sent, self._charged = self._clock.now(), 0.0
        self._last_token: float | None = None
        return self._sent

    def token(self) -> None:
        now = self._clock.now()
        if self._last_token is not None:
            gap = min(now - self._last_token, LONGEST_GAP)
            self.seconds += gap
            self._charged += self._clock.charge(gap)
        self._last_token = now

    def reported(self, seconds: float) -> None:
        """The gateway's own figure, which includes the tool calls that it holds back until the reply has ended."""
        more = max(min(seconds, self._clock.now() - self._sent) - self.seconds, 0)
        self.seconds += more
        if self._clock.is_paused:
            self._charged += more
            self._clock.add(-more)

    def refund(self, wall: bool) -> None:
        """The request failed, so none of its time is the agent's."""
        self._clock.add(self._clock.now() - self._sent if wall else self._charged)
        self.seconds = 0
