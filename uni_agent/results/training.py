"""The figures of a training run, by step. They are sums, so their size does not depend on the number of rollouts.

A training run's journal has a `group` entry for each prompt, with the records of all its rollouts.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from uni_agent.results import statistics
from uni_agent.results.record import Outcome

PARTITIONS = ("train", "val")
LENGTHS = ("turns", "sampled_tokens", "trajectory_tokens")


def step_name(partition: str, step: int) -> str:
    """Such as "train-step7". The folders of that step's rollouts begin with it."""
    return f"{partition}-step{step}"


def row_name(instance_id: str, uid: str) -> str:
    """An instance comes again in each epoch, so its folders are named by the prompt's uid too."""
    return f"{instance_id[:60]}.{uid}"


@dataclass
class Figures:
    """Of any number of groups. Rewards, stop reasons and lengths are those of the rollouts with a verdict."""

    groups: int = 0
    compared: int = 0  # groups with at least two verdicts
    uniform: int = 0  # those of them whose rewards are all equal, from which GRPO learns nothing
    verdicts: int = 0
    reward: float = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    stop_reasons: Counter[str] = field(default_factory=Counter)
    length_sums: Counter[str] = field(default_factory=Counter)
    longest: Counter[str] = field(default_factory=Counter)

    def add(self, records: list[dict[str, Any]]) -> None:
        verdicts = [record for record in records if record["reward"] is not None]
        self.groups += 1
        self.verdicts += len(verdicts)
        if len(verdicts) > 1:
            self.compared += 1
            self.uniform += len({record["reward"] for record in verdicts}) == 1
        self.outcomes.update(record["outcome"] for record in records)
        self.errors.update(record["error_kind"] for record in records if record["error_kind"])
        for record in verdicts:
            self.reward += record["reward"]
            self.stop_reasons[record["stop_reason"] or "unknown"] += 1
            values = record["steps"], record["completion_tokens"], record["trajectory_tokens"]
            lengths = Counter(dict(zip(LENGTHS, values, strict=True)))
            self.length_sums += lengths
            self.longest |= lengths

    def to_json(self) -> dict[str, Any]:
        return {
            "groups": self.groups,
            "rollouts": self.outcomes.total(),
            "counts": {outcome.value: self.outcomes[outcome] for outcome in Outcome},
            "reward": self._mean(self.reward),
            "resolve_rate_graded": self._mean(self.outcomes[Outcome.RESOLVED]),
            "no_variance": self.uniform / self.compared if self.compared else None,
            "errors": dict(self.errors.most_common()),
            "stop_reasons": dict(self.stop_reasons.most_common()),
            **{name: {"mean": self._mean(self.length_sums[name]), "max": self.longest[name]} for name in LENGTHS},
        }

    def flat(self) -> dict[str, float]:
        """As a trainer's logger takes them, such as {"errors/sandbox_died": 2}. What is unknown is left out."""
        found: dict[str, Any] = {}
        for name, value in self.to_json().items():
            found |= {f"{name}/{key}": each for key, each in value.items()} if type(value) is dict else {name: value}
        return {name: value for name, value in found.items() if value is not None}

    def _mean(self, total: float) -> float | None:
        return total / self.verdicts if self.verdicts else None


@dataclass
class Step:
    launch: int
    first: int  # the places in the journal of its first and its last entry
    last: int = 0
    figures: Figures = field(default_factory=Figures)
    resolve_rates: Counter[float] = field(default_factory=Counter)  # of its groups


class Training:
    """A training run as its journal tells it."""

    def __init__(self) -> None:
        self.steps: dict[tuple[int, str], Step] = {}
        self._launch = 0
        self._ended = False
        self._finished_at: float | None = None

    def apply(self, entry: dict[str, Any], place: int) -> None:
        if entry["type"] == "group":
            self._add_group(entry, place)
        elif entry["type"] in ("start", "stop"):
            self._launch += entry["type"] == "start"
            self._ended = entry["type"] == "stop" and not entry["reason"]

    def _add_group(self, entry: dict[str, Any], place: int) -> None:
        key, records = (int(entry["step"]), str(entry["partition"])), entry["records"]
        if key not in self.steps or self.steps[key].launch != self._launch:
            self.steps[key] = Step(self._launch, place)  # after a checkpoint was restored, the later run of it counts
        step = self.steps[key]
        step.last, self._finished_at = place, entry["time"]
        step.figures.add(records)
        step.resolve_rates[sum(each["outcome"] == Outcome.RESOLVED for each in records) / (len(records) or 1)] += 1

    def by_step(self) -> list[dict[str, Any]]:
        return [
            {"name": step_name(partition, number), "step": number, "partition": partition, **step.figures.to_json()}
            for (number, partition), step in sorted(self.steps.items())
        ]

    def headline(self, live: bool) -> dict[str, Any]:
        """What takes the place of a batch run's values in the list of runs: totals over all steps."""
        outcomes = sum((step.figures.outcomes for step in self.steps.values()), Counter[str]())
        rates = sum((step.resolve_rates for step in self.steps.values()), Counter[float]())
        total, graded = outcomes.total(), sum(step.figures.verdicts for step in self.steps.values())
        return {
            "training": True,
            "state": "running" if live else "complete" if self._ended else "stopped",
            "finished_at": self._finished_at,
            "num_prompts": rates.total(),
            "planned": total,
            "graded": graded,
            "counts": {outcome.value: outcomes[outcome] for outcome in Outcome},
            "resolve_rate": outcomes[Outcome.RESOLVED] / total if total else 0.0,
            "resolve_rate_graded": outcomes[Outcome.RESOLVED] / graded if graded else None,
            "ci95": list(statistics.interval(list(rates.elements()))),
        }
