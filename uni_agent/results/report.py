"""The figures of a run, finished or not, for `uni-agent report` and the viewer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uni_agent.results import causes, failures, statistics
from uni_agent.results.journal import Run
from uni_agent.results.record import FORMAT_VERSION, Outcome, Record

PHASES = ("sandbox_start", "setup", "held", "queued", "model", "tools", "grading")


def finished_records(run: Run) -> list[Record]:
    """The records of planned rollouts that ran to an end. A journal can hold more, from a launch with a larger plan."""
    uids = {row.uid for row in run.rows}
    return [
        record
        for record in run.records.values()
        if record.uid in uids and record.rollout_index < run.n and record.outcome is not Outcome.PENDING
    ]


def headline(run: Run, live: bool) -> dict[str, Any]:
    """A run's state, counts and resolve rate. Reports, the viewer and the result JSON all take them from here."""
    records, planned = finished_records(run), len(run.rows) * run.n
    counts = _counts(records, planned)
    graded = len(records) - counts["error"]
    return {
        "run_id": run.run_id,
        "state": "running" if live else "stopped" if counts["pending"] or not planned else "complete",
        "stopped": None if live else run.stopped,
        "model": model_name(run),
        "started_at": run.started_at,
        "finished_at": max((record.finished_at or 0 for record in records), default=0) or None,
        "num_prompts": len(run.rows),
        "n": run.n,
        "planned": planned,
        "graded": graded,
        "counts": counts,
        "resolve_rate": counts["resolved"] / planned if planned else 0.0,
        "resolve_rate_graded": counts["resolved"] / graded if graded else None,
        "ci95": list(statistics.interval([count / run.n for count in _resolved_per_row(run, records)])),
        **(run.training.headline(live) if run.training else {}),
    }


def pass_at_k(run: Run) -> dict[str, float]:
    return statistics.pass_at_k(_resolved_per_row(run, finished_records(run)), run.n) if run.rows else {}


def _resolved_per_row(run: Run, records: Sequence[Record]) -> list[int]:
    resolved = Counter(record.uid for record in records if record.outcome is Outcome.RESOLVED)
    return [resolved[row.uid] for row in run.rows]


def figures(run: Run, live: bool, log_dir: Path | None = None) -> dict[str, Any]:
    """With `log_dir`, the failures of runs that the first release stored are grouped by their tests too."""
    records = finished_records(run)
    verdicts = [record for record in records if record.has_verdict]
    return {
        "format_version": FORMAT_VERSION,
        **headline(run, live),
        "pass_at_k": pass_at_k(run),
        "retried_verdicts": sum(record.attempts > 1 for record in verdicts),
        "repositories": _repositories(run, records),
        "stop_reasons": _stop_reasons(verdicts),
        "flags": dict(Counter(flag for record in records for flag in set(record.flags)).most_common()),
        "errors": causes.by_kind([record for record in records if record.outcome is Outcome.ERROR]),
        "failures": failures.groups(log_dir, verdicts),
        "rewards": _rewards(verdicts),
        "usage": run.usage().to_json(),
        "steps": _describe([record.steps for record in records]),
        "prompt_tokens": _describe([record.prompt_tokens for record in records]),
        "completion_tokens": _describe([record.completion_tokens for record in records]),
        "seconds": _seconds(records),
        "launches": len(run.launches),
        "running_seconds": sum(end - start for start, end in run.launches),
    }


def model_name(run: Run) -> str | None:
    manifest = run.about.get("manifest")
    named = manifest.get("model") if isinstance(manifest, dict) else None
    names = (run.about.get("served_model_name"), run.about.get("model_path"), named)
    return next((name for name in names if name and isinstance(name, str)), None)


def _counts(records: Sequence[Record], planned: int) -> dict[str, int]:
    counted = Counter(record.outcome for record in records)
    counted[Outcome.PENDING] = planned - len(records)
    return {outcome.value: counted[outcome] for outcome in Outcome}


def _repositories(run: Run, records: Sequence[Record]) -> list[dict[str, Any]]:
    repo_of = {row.uid: row.repo for row in run.rows}
    groups = defaultdict(list)
    for record in records:
        groups[repo_of[record.uid]].append(record)
    return [
        {"repo": repo, "planned": tasks * run.n, "counts": _counts(groups[repo], tasks * run.n)}
        for repo, tasks in Counter(repo_of.values()).most_common()
    ]


def _rewards(verdicts: Sequence[Record]) -> dict[str, Any]:
    """A reward is partial if it is not the 1 or 0 that its outcome implies."""
    partial = [record.reward or 0 for record in verdicts if record.reward != (record.outcome is Outcome.RESOLVED)]
    mean = sum(record.reward or 0 for record in verdicts) / len(verdicts) if verdicts else None
    return {"mean": mean, "partial": len(partial), "of_partial": _describe(partial)}


def _stop_reasons(verdicts: Sequence[Record]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for record in verdicts:
        groups[record.stop_reason].append(record)
    return [
        {"stop_reason": reason, "count": len(group), "counts": _counts(group, len(group))}
        for reason, group in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]


def _seconds(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    """The time spent in each phase. `other` is the part of the total that no phase accounts for."""
    times = [record.seconds for record in records]
    inside = [sum(each.get(phase, 0) for phase in PHASES) for each in times]
    totals = [max(each.get("total", 0), known) for each, known in zip(times, inside, strict=True)]
    return {
        **{phase: _describe([each.get(phase, 0) for each in times]) for phase in PHASES},
        "other": _describe([total - known for total, known in zip(totals, inside, strict=True)]),
        "total": _describe(totals),
    }


def _describe(values: Sequence[float]) -> dict[str, float]:
    ordered = sorted(values) or [0]
    count, total = len(ordered), sum(ordered)
    median = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    return {"sum": total, "mean": total / count, "median": median, "max": ordered[-1]}
