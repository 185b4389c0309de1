"""Compare two runs task by task. Rollouts with no verdict are left out, and the notes say how many."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from uni_agent.errors import BadInput
from uni_agent.results import statistics
from uni_agent.results.journal import Run
from uni_agent.results.record import FORMAT_VERSION, Outcome
from uni_agent.usage import Usage

ALPHA = 0.05
LARGEST_RESULT = 1 << 30
DEEPEST_MANIFEST = 64
_UNSET = object()


@dataclass
class Side:
    """One of the two runs, counted by instance id."""

    name: str
    manifest: Any
    usage: Usage | None  # None in a result of the first release
    planned: Counter[str] = field(default_factory=Counter)
    graded: Counter[str] = field(default_factory=Counter)
    resolved: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[Outcome] = field(default_factory=Counter)

    def add(self, instance_id: str, outcome: Outcome) -> None:
        self.planned[instance_id] += 1
        self.graded[instance_id] += outcome not in (Outcome.ERROR, Outcome.PENDING)
        self.resolved[instance_id] += outcome is Outcome.RESOLVED
        self.outcomes[outcome] += 1

    @property
    def resolve_rate(self) -> float:
        return self.resolved.total() / max(1, self.planned.total())


def side_of_run(run: Run) -> Side:
    side = Side(run.run_id, run.about.get("manifest"), run.usage())
    for record in run.rollouts():
        side.add(record.instance_id, record.outcome)
    return side


def side_of_result(path: Path) -> Side:
    result = _read_result(path)
    side = Side(str(result.get("run_id") or path.name), result.get("manifest"), _usage_in(result))
    for index, rollout in enumerate(result["rollouts"]):
        if not isinstance(rollout, dict) or not isinstance(rollout.get("instance_id"), str):
            raise BadInput(f"{path}: rollouts[{index}] has no instance_id. Give the file as `uni-agent run` wrote it.")
        if rollout.get("outcome") not in tuple(Outcome):
            raise BadInput(f"{path}: the outcome of rollouts[{index}] must be one of {', '.join(Outcome)}.")
        side.add(rollout["instance_id"], Outcome(rollout["outcome"]))
    return side


def _usage_in(result: dict[str, Any]) -> Usage | None:
    match result.get("usage"):
        case {"prompt_tokens": int(prompt), "cached_tokens": int(cached), "completion_tokens": int(output), **rest}:
            return Usage(prompt, cached, output, cost if isinstance(cost := rest.get("cost"), int | float) else None)
    return None


def _read_result(path: Path) -> dict[str, Any]:
    hint = "Give the file that `uni-agent run --result-path` wrote, or give --log-dir and two run ids."
    try:
        with open(path, "rb") as file:
            data = bytearray()
            while chunk := file.read(1 << 20):
                data += chunk
                if len(data) > LARGEST_RESULT:
                    raise BadInput(f"{path} is larger than {LARGEST_RESULT >> 30} GiB. {hint}")
        text = data.decode(json.detect_encoding(data))
        del data
        result = json.loads(text, object_hook=_without_details)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}. {hint}") from None
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 text. {hint}") from None
    except json.JSONDecodeError as error:
        raise BadInput(f"{path} is not JSON (line {error.lineno}). {hint}") from None
    except (RecursionError, ValueError):
        raise BadInput(
            f"{path} is not JSON that can be read: it nests too deeply, or has a huge number. {hint}"
        ) from None
    version = result.get("format_version", FORMAT_VERSION) if isinstance(result, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BadInput(f"{path} has format version {version}. Upgrade uni-agent to read it.")
    if not isinstance(result, dict) or not isinstance(result.get("rollouts"), list):
        raise BadInput(f"{path} has no list `rollouts`. {hint}")
    return result


def _without_details(value: dict[str, Any]) -> dict[str, Any]:
    """Keep only what is compared of each rollout's record, so that all records are never in memory at once."""
    is_record = "log_id" in value and "instance_id" in value and "outcome" in value
    return {"instance_id": value["instance_id"], "outcome": value["outcome"]} if is_record else value


def compare(a: Side, b: Side) -> dict[str, Any]:
    pairs = {
        task: statistics.Pair(a.resolved[task], a.graded[task], b.resolved[task], b.graded[task])
        for task in sorted(a.planned)
        if a.graded[task] and b.graded[task]
    }
    if not pairs:
        shared = a.planned.keys() & b.planned.keys()
        why = "none of their tasks has a verdict in both. Resume them first" if shared else "they share no task"
        raise BadInput(f"runs {a.name!r} and {b.name!r} cannot be paired: {why}.")
    delta, low, high = statistics.paired_difference(list(pairs.values()))
    p_value = statistics.paired_p_value(list(pairs.values()))
    changed = sorted(
        (task for task in pairs if pairs[task].difference), key=lambda task: -round(abs(pairs[task].difference), 9)
    )
    return {
        "delta": delta,
        "ci95": [low, high],
        "p_value": p_value,
        "gained": [task for task in changed if pairs[task].difference > 0],
        "lost": [task for task in changed if pairs[task].difference < 0],
        "verdict": "undecided" if p_value >= ALPHA else "better" if delta > 0 else "worse",
        "paired": len(pairs),
        "changed": {task: list(pairs[task]) for task in changed},
        "a": _describe(a, pairs),
        "b": _describe(b, pairs),
        "notes": list(_notes(a, b, len(pairs))),
        "manifest": list(_differences(a.manifest, b.manifest)) if a.manifest and b.manifest else None,
    }


def _describe(side: Side, paired: Iterable[str]) -> dict[str, Any]:
    rates = [side.resolved[task] / side.graded[task] for task in paired]
    return {
        "name": side.name,
        "tasks": len(side.planned),
        "rollouts": side.planned.total(),
        "resolve_rate": side.resolve_rate,
        "usage": side.usage and side.usage.to_json(),
        "paired_rate": sum(rates) / len(rates),
    }


def _notes(a: Side, b: Side, paired: int) -> Iterator[str]:
    for label, side, other in (("A", a, b), ("B", b, a)):
        if alone := sorted(side.planned.keys() - other.planned.keys()):
            yield f"The runs cover different tasks. Only in {label}, and left out: {some(alone)}."
    for label, side in (("A", a), ("B", b)):
        for outcome, words in ((Outcome.ERROR, "ended in an error"), (Outcome.PENDING, "are pending")):
            if count := side.outcomes[outcome]:
                yield f"In {label}, {count:,} of {side.planned.total():,} rollouts {words}. They are left out."
    shared = a.planned.keys() & b.planned.keys()
    if paired < len(shared):
        unpaired = sorted(task for task in shared if not (a.graded[task] and b.graded[task]))
        yield f"Tasks with no verdict in one of the runs, left out: {some(unpaired)}."
    if any(a.planned[task] != b.planned[task] for task in shared):
        yield "The runs differ in rollouts per task. Each task counts once, by its share of resolved rollouts."
    if paired < max(len(a.planned), len(b.planned)) or a.graded != a.planned or b.graded != b.planned:
        gap = (b.resolve_rate - a.resolve_rate) * 100
        yield f"The runs' own resolve rates, over all that each planned, differ by {gap:+.1f} points."


def some(names: list[str], most: int = 5) -> str:
    """Abbreviate a list to its length and its first few names."""
    return f"{len(names)} ({', '.join(names[:most])}{', ...' if len(names) > most else ''})"


def _differences(a: Any, b: Any, key: str = "", depth: int = 0) -> Iterator[dict[str, Any]]:
    """Each place where two nested values differ, with both as JSON text; None where one is not set."""
    if depth > DEEPEST_MANIFEST:
        raise BadInput(f"a manifest is nested more than {DEEPEST_MANIFEST} deep. Give files as `run` wrote them.")
    if isinstance(a, dict) and isinstance(b, dict):
        for name in dict.fromkeys([*a, *b]):
            yield from _differences(a.get(name, _UNSET), b.get(name, _UNSET), f"{key}.{name}", depth + 1)
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        for index, (left, right) in enumerate(zip(a, b, strict=True)):
            yield from _differences(left, right, f"{key}[{index}]", depth + 1)
    elif a != b:
        yield {"key": key.removeprefix("."), "a": _as_text(a), "b": _as_text(b)}


def _as_text(value: Any) -> str | None:
    try:
        return None if value is _UNSET else orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        return "(nested too deeply to show)"
