"""The result JSON of a run, and its summary."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import orjson

from uni_agent.files import replacing
from uni_agent.results import report
from uni_agent.results.journal import Run
from uni_agent.results.record import FORMAT_VERSION
from uni_agent.usage import Usage


def build_result(run: Run) -> dict[str, Any]:
    records, headline = list(run.rollouts()), report.headline(run, live=False)
    scores_by_uid: dict[str, list[float]] = {}
    for record in records:
        if record.reward is not None:
            scores_by_uid.setdefault(record.uid, []).append(record.reward)
    scores = [score for row in scores_by_uid.values() for score in row]
    return {
        "format_version": FORMAT_VERSION,
        "run_id": run.run_id,
        "complete": not headline["counts"]["pending"],
        "stopped": run.stopped,
        **run.about,
        "n": run.n,
        "counts": {name: count for name, count in headline["counts"].items() if count or name != "pending"},
        **{key: headline[key] for key in ("resolve_rate", "resolve_rate_graded", "ci95")},
        "pass_at_k": report.pass_at_k(run),
        "usage": run.usage().to_json(),
        "num_prompts": len(run.rows),
        "num_scored_sessions": len(scores),
        "mean_rm_score": _mean(scores),
        "mean_rm_score_over_prompts": _mean([sum(row) / len(row) for row in scores_by_uid.values()]),
        "scores": scores,
        "scores_by_uid": scores_by_uid,
        "rollouts": [record.to_json() for record in records],
    }


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None


def write_result(result: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        file.write(orjson.dumps(result, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def summary(result: dict[str, Any]) -> str:
    total, tasks = len(result["rollouts"]), result["num_prompts"]
    lines = [f"Run {result['run_id']}: {total} rollout{'s' * (total != 1)} of {tasks} task{'s' * (tasks != 1)}"]
    lines += [f"  {name.replace('_', ' '):17}{count:>6}" for name, count in result["counts"].items()]
    low, high = result["ci95"]
    lines.append(f"  {'resolve rate':17}{result['resolve_rate']:>6.1%}  (95% interval {low:.1%} to {high:.1%})")
    if result["resolve_rate_graded"] is not None and result["num_scored_sessions"] < total:
        lines.append(f"  {'of those graded':17}{result['resolve_rate_graded']:>6.1%}")
    if (usage := Usage(**result["usage"])).prompt_tokens:
        lines.append(f"  {usage}")
    if flags := Counter(flag for rollout in result["rollouts"] for flag in set(rollout["flags"])):
        lines.append("Flagged: " + ", ".join(f"{count} x {printable(flag)}" for flag, count in flags.most_common()))
    errors: dict[str, list[str]] = {}
    for rollout in result["rollouts"]:
        if rollout["error"]:
            errors.setdefault(rollout["error_kind"], []).append(rollout["error"])
    for kind, messages in errors.items():
        lines.append(f"{len(messages)} x {kind}, such as: {printable(messages[0][:400])}")
    return "\n".join(lines)


def printable(text: str) -> str:
    """Replace line breaks and control characters with spaces, so that the text is safe to print."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)
