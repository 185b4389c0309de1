"""Seeded sets of rollouts. Each cache is sized so that the final contexts total five times all the caches."""

import random
from dataclasses import dataclass

SYSTEM_TOKENS = 512
OVERLOAD = 5


@dataclass(frozen=True)
class Turn:
    output_tokens: int
    tool_seconds: float
    result_tokens: int


@dataclass(frozen=True)
class Plan:
    row: int
    row_tokens: int
    turns: list[Turn]


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int = 128
    n: int = 1
    replicas: int = 1
    lengths: str = "even"  # 8 to 48 turns; or "heavy": most have few, and some have over a hundred
    tools: str = "short"  # about 50 ms; "mixed": one in twenty takes about 15 s; "long": each takes about 1 s
    setup_seconds: float = 0.3
    grading_seconds: float = 0.3

    def plans(self, seed=0):
        rng, plans = random.Random(seed), []
        for row in range(self.rows):
            row_tokens = rng.randint(200, 600)
            usual = rng.randint(8, 48) if self.lengths == "even" else min(4 + rng.lognormvariate(2.7, 0.9), 120)
            for _ in range(self.n):
                count = round(usual * (rng.uniform(0.7, 1.3) if self.n > 1 else 1))
                plans.append(Plan(row, row_tokens, [self._turn(rng) for _ in range(count)]))
        return plans

    def _turn(self, rng):
        mean = 1 if self.tools == "long" else 15 if self.tools == "mixed" and rng.random() < 0.05 else 0.05
        return Turn(rng.randint(20, 60), mean * rng.uniform(0.5, 1.5), rng.randint(40, 280))

    def cache_tokens(self, plans):
        turns = sum(turn.output_tokens + turn.result_tokens for plan in plans for turn in plan.turns)
        return (turns + sum(SYSTEM_TOKENS + plan.row_tokens for plan in plans)) // OVERLOAD // self.replicas


WORKLOADS = [
    Workload("short tools"),
    Workload("heavy-tailed lengths", lengths="heavy"),
    Workload("some tools of 15 s", tools="mixed"),
    Workload("all tools of 1 s", tools="long"),
    Workload("n = 8", rows=16, n=8),
    Workload("four replicas", rows=256, replicas=4),
    Workload("four replicas, n = 8, heavy-tailed", rows=32, n=8, replicas=4, lengths="heavy"),
]
