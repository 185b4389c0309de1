"""How well a launch has used the model: cache hits, output speed, and where its rollouts' time went."""

from __future__ import annotations

import time
from collections import defaultdict

from uni_agent.batch.events import Planned
from uni_agent.service import events
from uni_agent.usage import Usage

# What is shown, and the keys of a record's `seconds` that it sums.
PARTS = {
    "held": ("held",),
    "queued": ("queued",),
    "model": ("model",),
    "tools": ("tools",),
    "set-up": ("sandbox_start", "setup"),
    "grading": ("grading",),
}


class Throughput:
    def __init__(self) -> None:
        self.usage = Usage()
        self._hits = self._queries = 0  # by the engine's own counters
        self._seconds = defaultdict[str, float](float)
        self._started = self._last_reply = 0.0

    def on_event(self, event: events.Event) -> None:
        match event:
            case Planned():
                self._started = time.monotonic()
            case events.Replied(usage):
                self.usage, self._last_reply = self.usage + usage, time.monotonic()
            case events.CacheHits(hits, queries):
                self._hits, self._queries = self._hits + hits, self._queries + queries
            case events.Finished(record):
                for part, keys in PARTS.items():
                    self._seconds[part] += sum(record.seconds.get(key, 0) for key in keys)

    def lines(self) -> list[str]:
        """Nothing until the model has replied."""
        if not self.usage.completion_tokens:
            return []
        speed = self.usage.completion_tokens / max(self._last_reply - self._started, 1e-3)
        lines = [f"{speed:,.0f} output tokens/s"]
        if self.usage.cached_tokens or self._queries:  # vLLM's replies have the count only if it is told to add it
            by_replies = self.usage.cached_tokens / max(self.usage.prompt_tokens, 1)
            lines[0] += f", {by_replies or self._hits / self._queries:.0%} of prompt tokens cached"
        if total := sum(self._seconds.values()):
            lines.append("time: " + ", ".join(f"{self._seconds[part] / total:.0%} {part}" for part in PARTS))
        return lines
