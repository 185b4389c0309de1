"""What one worker learns of an endpoint, all learn: the run backs off as a whole."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from uni_agent.model import Endpoint, ModelPool
from uni_agent.model.gate import Gate


@dataclass
class Tidings:
    throttled: dict[str, float] = field(default_factory=dict)  # seconds, by gate
    back: set[str] = field(default_factory=set)  # gates whose outage has ended
    proven: bool = False

    def __bool__(self) -> bool:
        return bool(self.throttled or self.back or self.proven)


class _Gate(Gate):
    def __init__(self, name: str, outage_timeout: float, on_throttle: Callable[[], None]) -> None:
        super().__init__(name, outage_timeout)
        self.untold = False
        self.told_back = -math.inf
        self._on_throttle = on_throttle

    def throttle(self, seconds: float) -> None:
        super().throttle(seconds)
        self.untold = True
        self._on_throttle()


class SharedPool(ModelPool):
    """It tells only what it has met itself, so that nothing echoes between workers."""

    def __init__(self, outage_timeout: float, on_throttle: Callable[[], None]) -> None:
        super().__init__(outage_timeout)
        self._on_throttle = on_throttle
        self._own: dict[str, _Gate] = {}
        self._told_proven = False

    def gate(self, endpoint: Endpoint) -> Gate:
        return self._gate(endpoint.health_url or str(endpoint))

    def _gate(self, name: str) -> _Gate:
        if name not in self._own:
            self.gates[name] = self._own[name] = _Gate(name, self.outage_timeout, self._on_throttle)
        return self._own[name]

    def tell(self) -> Tidings:
        tidings = Tidings(proven=self.proven and not self._told_proven)
        self._told_proven = self.proven
        for name, gate in self._own.items():
            if gate.untold:
                tidings.throttled[name] = gate.closed_for
            if gate.back_since > gate.told_back:
                tidings.back.add(name)
            gate.untold, gate.told_back = False, gate.back_since
        return tidings

    def hear(self, tidings: Tidings) -> None:
        for name, seconds in tidings.throttled.items():
            Gate.throttle(self._gate(name), seconds)
        for gate in map(self._gate, tidings.back):
            gate.back_since = gate.told_back = time.monotonic()
        if tidings.proven:
            self.proven = self._told_proven = True
