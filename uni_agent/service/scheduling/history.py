"""What recent rollouts were like, from which the scheduler predicts the next. Its size is fixed."""

from __future__ import annotations

import bisect
import math
import zlib
from array import array
from collections import deque


class Average:
    """The mean of about the last `window` values. Until there is one, it is the guess."""

    def __init__(self, guess: float, window: int) -> None:
        self.value = guess
        self._count = 0
        self._window = window

    def add(self, value: float) -> None:
        self._count = min(self._count + 1, self._window)
        self.value += (value - self.value) / self._count


HORIZONS = (1, 4, 8, 12, 18, 26)  # in turns


class Survival:
    """The chance that a rollout which has had some turns goes on for some more. Rollouts still running count too."""

    TURNS = 512  # longer rollouts share the last count
    PRIOR = 0.02  # the chance of ending at a turn that few have reached

    def __init__(self) -> None:
        self._reached = [0.0] * self.TURNS
        self._ended = [0.0] * self.TURNS
        self._chances: dict[int, list[float]] = {}
        self._changes = 0

    def reached(self, turns: int) -> None:
        turns = min(turns, self.TURNS - 1)
        self._reached[turns] += 1
        if self._reached[turns] > 1000:  # older rollouts count less
            self._reached[turns], self._ended[turns] = self._reached[turns] / 2, self._ended[turns] / 2
        self._changes += 1
        if self._changes % 32 == 0:
            self._chances.clear()

    def ended(self, turns: int) -> None:
        self._ended[min(turns, self.TURNS - 1)] += 1

    def chances(self, turns: int) -> list[float]:
        """For each of `HORIZONS`. The next turn is taken as certain."""
        turns = min(turns, self.TURNS - 1)
        if turns not in self._chances:
            chance, chances = 1.0, []
            for ahead in range(1, HORIZONS[-1] + 1):
                chances += [chance] if ahead in HORIZONS else []
                at = min(turns + ahead, self.TURNS - 1)
                chance *= max(1 - (self._ended[at] + 4 * self.PRIOR) / (self._reached[at] + 4), 0)
            self._chances[turns] = chances
        return self._chances[turns]


class ToolTimes:
    """How long the latest tool calls took."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=512)
        self._sorted: list[float] = []

    def add(self, seconds: float) -> None:
        if len(self._latest) == self._latest.maxlen:
            del self._sorted[bisect.bisect_left(self._sorted, self._latest[0])]
        self._latest.append(seconds)
        bisect.insort(self._sorted, seconds)

    def remaining(self, elapsed: float) -> float:
        """The median time left of a call that has run this long. The longest so far is given as long again."""
        longer = bisect.bisect_right(self._sorted, elapsed)
        if longer == len(self._sorted):
            return elapsed
        return self._sorted[(longer + len(self._sorted)) // 2] - elapsed


class RowLengths:
    """How long each row's agent last worked. Rows that collide in the table only start in a worse order."""

    SLOTS = 1 << 18

    def __init__(self) -> None:
        self._seconds = array("f", [math.nan]) * self.SLOTS
        self._mean = Average(0, 1000)

    def add(self, instance_id: str, seconds: float) -> None:
        self._seconds[self._slot(instance_id)] = seconds
        self._mean.add(seconds)

    def above_average(self, instance_id: str) -> float:
        """In seconds; 0 for a row that has not run yet."""
        seconds = self._seconds[self._slot(instance_id)]
        return 0 if math.isnan(seconds) else seconds - self._mean.value

    def _slot(self, instance_id: str) -> int:
        return zlib.crc32(instance_id.encode(errors="replace")) % self.SLOTS
