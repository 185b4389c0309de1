"""Pair two runs by task, and test whether B's resolve rate differs from A's."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uni_agent.cli import text
from uni_agent.usage import Usage

JSON_KEYS = ("delta", "ci95", "p_value", "gained", "lost")
MOST_TASKS = 50
VERDICTS = {
    "better": "B is better than A, at the 5% level.",
    "worse": "B is worse than A, at the 5% level.",
    "undecided": "Chance could explain this, at the 5% level. That does not show that the runs are equal.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="RESULT_A.json", help="the baseline, as `uni-agent run --result-path` wrote it")
    add("b", metavar="RESULT_B.json", help="the run to judge against it")
    add("--log-dir", metavar="D", help="take A and B as the ids of runs in this folder")
    add("--json", action="store_true", help=f"print {{{', '.join(JSON_KEYS)}}}; notes go to standard error")


def main(args: argparse.Namespace) -> int:
    from uni_agent.results import compare, journal

    if args.log_dir is None:
        a, b = (compare.side_of_result(Path(name)) for name in (args.a, args.b))
    else:
        log_dir = text.log_dir(args.log_dir)
        a, b = (compare.side_of_run(journal.read_evaluation(log_dir, name)) for name in (args.a, args.b))
    comparison = compare.compare(a, b)
    notes = [f"Note: {note}" for note in comparison["notes"]]
    if args.json:
        print(json.dumps({key: comparison[key] for key in JSON_KEYS}))
        text.show(notes, sys.stderr)
    else:
        text.show([*_score(comparison), *notes, *_tasks(comparison), "", *_manifests(comparison["manifest"])])
    return 0


def _score(comparison: dict[str, Any]) -> Iterator[str]:
    rows = [
        [label, run["name"], run["tasks"], run["rollouts"], f"{run['resolve_rate']:.1%}", f"{run['paired_rate']:.1%}"]
        for label, run in (("A", comparison["a"]), ("B", comparison["b"]))
    ]
    yield from text.table([["", "Run", "Tasks", "Rollouts", "Resolve rate", "On paired tasks"], *rows], left=2)
    for label, run in (("A", comparison["a"]), ("B", comparison["b"])):
        if run["usage"] and run["usage"]["prompt_tokens"]:
            yield f"{label} used {Usage(**run['usage'])}"
    yield ""
    low, high = (100 * end for end in comparison["ci95"])
    p_value = "p < 0.0001" if comparison["p_value"] < 1e-4 else f"p = {comparison['p_value']:.3g}"
    yield (
        f"B - A: {100 * comparison['delta']:+.1f} points over {comparison['paired']:,} paired tasks "
        f"(95% interval {low:+.1f} to {high:+.1f}; {p_value})"
    )
    yield VERDICTS[comparison["verdict"]]


def _tasks(comparison: dict[str, Any]) -> Iterator[str]:
    for name in ("gained", "lost"):
        tasks = comparison[name]
        yield ""
        yield f"{name.capitalize()}: {len(tasks):,}"
        rows = [[task, "{}/{} -> {}/{}".format(*comparison["changed"][task])] for task in tasks[:MOST_TASKS]]
        yield from (f"  {line}" for line in text.table(rows))
        if len(tasks) > MOST_TASKS:
            yield f"  and {len(tasks) - MOST_TASKS:,} more, which --json lists"


def _manifests(differences: list[dict[str, Any]] | None) -> Iterator[str]:
    if not differences:
        yield "A run has no manifest, so none are compared." if differences is None else "The manifests are the same."
        return
    yield "The manifests differ in:"
    for each in differences:
        a, b = each["a"] or "(not set)", each["b"] or "(not set)"
        # Two prompts may agree for pages, so show long values from where they part.
        same = next((at for at, (left, right) in enumerate(zip(a, b, strict=False)) if left != right), 0)
        a, b = (f"...{value[same - 20 :]}" if same > 50 else value for value in (a, b))
        yield f"  {each['key']}: {text.cut(a, 80)} -> {text.cut(b, 80)}"
