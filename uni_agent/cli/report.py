"""Show the figures of a run, finished or not. With no --run-id, list the runs of a log folder."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uni_agent.cli import report_training, text
from uni_agent.errors import BadInput, choices
from uni_agent.usage import Usage

OUTCOMES = ("resolved", "wrong_answer", "timeout", "error", "pending")
MOST_REPOSITORIES = 30
MOST_CAUSES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text.add_log_dir(parser)
    add = parser.add_argument
    add("--run-id", metavar="R", help="the run to report on")
    add("--predictions", metavar="FILE", help="write the patches as the official SWE-bench harness reads them")
    add("--rollout-index", type=int, metavar="K", help="which rollout of each task --predictions takes (default: 0)")
    add("--step", metavar="NAME", help="one step of a training run, such as train-step7")
    add("--json", action="store_true", help="print JSON in place of text")


def main(args: argparse.Namespace) -> int:
    from uni_agent.results import claim, journal, layout, predictions, report, training_steps

    log_dir = text.log_dir(args.log_dir, args.run_id)
    if args.rollout_index is not None and args.predictions is None:
        raise BadInput("--rollout-index can only be used with --predictions.")
    if args.run_id is None:
        if args.predictions is not None:
            raise BadInput(f"--predictions needs --run-id. {choices('', layout.run_ids(log_dir))}")
        return _list_runs(log_dir, args.json)
    live = claim.is_live(log_dir, layout.check_run_id(args.run_id))  # first, so that a run that just ended is whole
    run = journal.read_run(log_dir, args.run_id)
    if args.step is not None:
        run, live = training_steps.read_step(log_dir, run, args.step), False
    elif run.training:
        if args.predictions is not None:
            raise BadInput("for a training run, --predictions needs --step, such as --step val-step20.")
        return report_training.show(run, live, args.json)
    figures, notes = report.figures(run, live, log_dir), []
    if args.predictions is not None:
        notes = predictions.write_predictions(log_dir, run, args.predictions, args.rollout_index or 0)
    if args.json:
        print(json.dumps(figures, indent=2))
        text.show(notes, sys.stderr)
    else:
        sections = [*(list(section(figures)) for section in _SECTIONS), notes]
        text.show([line for section in sections if section for line in ("", *section)][1:])
    return 0


def _list_runs(log_dir: Path, as_json: bool) -> int:
    from uni_agent.results import claim, journal, layout, report

    runs, unread = [], []
    for run_id in layout.run_ids(log_dir):
        try:
            live = claim.is_live(log_dir, run_id)
            runs.append(report.headline(journal.read_run(log_dir, run_id), live))
        except BadInput as error:
            unread.append(f"warning: {error}")
    runs.sort(key=lambda run: run["started_at"] or 0)
    if as_json:
        print(json.dumps(runs, indent=2))
    elif runs:
        heads = ["Run", "Started", "State", "Model", "Tasks", "n", "Ended", "Errors", "Resolve rate", "95% interval"]
        text.show([*text.table([heads, *map(_run_row, runs)], left=4), "", "Add --run-id for the figures of one."])
    else:
        text.show([f"{log_dir} holds no runs."])
    text.show(unread, sys.stderr)
    return 0


def _run_row(run: dict[str, Any]) -> list[object]:
    counts = run["counts"]
    return [
        *(run["run_id"], _date(run["started_at"]), run["state"], run["model"] or "-", run["num_prompts"], run["n"]),
        f"{run['planned'] - counts['pending']}/{run['planned']}",
        counts["error"],
        f"{run['resolve_rate']:.1%}",
        "{:.1%} to {:.1%}".format(*run["ci95"]),
    ]


def _score(run: dict[str, Any]) -> Iterator[str]:
    counts, graded_rate = run["counts"], run["resolve_rate_graded"]
    yield f"Run {run['run_id']}: {run['state']}" + (f" ({text.cut(run['stopped'], 400)})" if run["stopped"] else "")
    model = f", model {run['model']}" if run["model"] else ""
    yield f"{run['num_prompts']:,} tasks, n = {run['n']}{model}, started {_date(run['started_at'])}"
    if run["model"] == "scripted":
        yield "The replies were scripted: this is no model's score."
    yield ""
    interval = "95% interval {:.1%} to {:.1%}".format(*run["ci95"])
    yield f"Resolve rate     {run['resolve_rate']:>6.1%}  {counts['resolved']:,} of {run['planned']:,}; {interval}"
    graded = "-" if graded_rate is None else f"{graded_rate:.1%}"
    yield f"Of those graded  {graded:>6}  {counts['resolved']:,} of {run['graded']:,}"
    if (rewards := run["rewards"])["partial"]:
        of_partial = "mean {mean:.3g}, median {median:.3g}, most {max:.3g}".format(**rewards["of_partial"])
        yield f"Mean reward      {rewards['mean']:>6.3f}  {rewards['partial']:,} partial rewards: {of_partial}"
    for k, rate in run["pass_at_k"].items():
        if run["n"] <= 8 or int(k) == run["n"] or int(k).bit_count() == 1:
            yield f"{f'pass@{k}':17}{rate:>6.1%}"
    if run["graded"] < run["planned"]:
        yield ""
        yield f"No verdict yet: {counts['error']:,} ended in an error and {counts['pending']:,} are pending."
        best = (counts["resolved"] + run["planned"] - run["graded"]) / run["planned"]
        yield f"The resolve rate, its interval and pass@k count them as unresolved. The rate can reach {best:.1%}."


def _outcomes(run: dict[str, Any]) -> Iterator[str]:
    rows = [[_words(name), run["counts"][name], _share(run["counts"][name], run["planned"])] for name in _shown(run)]
    yield from text.table([["Outcome", "Rollouts", "Share"], *rows])
    yield f"Verdicts that needed a retry: {run['retried_verdicts']:,} of {run['graded']:,}"


def _repositories(run: dict[str, Any]) -> Iterator[str]:
    groups, names = run["repositories"], _shown(run)
    if any(group["repo"] for group in groups):
        rows = [
            [
                *(group["repo"] or "(none)", group["planned"], *(group["counts"][name] for name in names)),
                _share(group["counts"]["resolved"], group["planned"]),
            ]
            for group in groups[:MOST_REPOSITORIES]
        ]
        yield from text.table([["Repository", "Rollouts", *(_words(n).capitalize() for n in names), "Rate"], *rows])
        if len(groups) > MOST_REPOSITORIES:
            yield f"and {len(groups) - MOST_REPOSITORIES:,} smaller ones, which --json lists"


def _stop_reasons(run: dict[str, Any]) -> Iterator[str]:
    if rows := [
        [each["stop_reason"] or "-", each["count"], each["counts"]["resolved"]] for each in run["stop_reasons"]
    ]:
        yield from text.table([["Stop reason", "Verdicts", "Resolved"], *rows])


def _failures(run: dict[str, Any]) -> Iterator[str]:
    if rows := [[each["meaning"], each["log_id"], each["count"]] for each in run["failures"]]:
        yield from text.table([["Why unresolved (a rollout may show several)", "Example", "Rollouts"], *rows], left=2)


def _flags(run: dict[str, Any]) -> Iterator[str]:
    if run["flags"]:
        yield from text.table([["Flag", "Rollouts"], *run["flags"].items()])


def _errors(run: dict[str, Any]) -> Iterator[str]:
    if run["errors"]:
        yield "Errors by kind"
    for group in run["errors"]:
        yield f"{group['kind']}: {group['count']:,}. {group['mend']}".rstrip()
        for cause in group["causes"][:MOST_CAUSES]:
            yield f"  {cause['count']:,} like: {text.cut(cause['message'], 200)}"
        if rest := sum(cause["count"] for cause in group["causes"][MOST_CAUSES:]):
            yield f"  {rest:,} with other causes, which --json and the viewer list"


def _usage(run: dict[str, Any]) -> Iterator[str]:
    if run["steps"]["sum"]:
        rows = [
            [_words(name), *(round(run[name][figure]) for figure in ("sum", "mean", "median", "max"))]
            for name in ("steps", "prompt_tokens", "completion_tokens")
        ]
        yield from text.table([["Usage (last attempts)", "Sum", "Mean", "Median", "Most"], *rows])
    if (usage := Usage(**run["usage"])).prompt_tokens:
        yield f"All attempts: {usage}"
        if usage.cost and run["graded"]:
            resolved = run["counts"]["resolved"]
            each_resolved = f", ${usage.cost / resolved:,.4f} for each resolved rollout" if resolved else ""
            yield f"${usage.cost / run['graded']:,.4f} for each verdict{each_resolved}"


def _time(run: dict[str, Any]) -> Iterator[str]:
    if total := run["seconds"]["total"]["sum"]:
        rows = [
            [_words(phase), *map(_duration, spread.values()), _share(spread["sum"], total)]
            for phase, spread in run["seconds"].items()
        ]
        yield from text.table([["Time (last attempts)", "Sum", "Mean", "Median", "Most", "Share"], *rows])
        launches = f" in {run['launches']:,} launches, without the pauses between them" if run["launches"] > 1 else ""
        yield f"The run has run for {_duration(run['running_seconds'])}{launches}."


_SECTIONS = (_score, _outcomes, _repositories, _stop_reasons, _failures, _flags, _errors, _usage, _time)


def _shown(run: dict[str, Any]) -> list[str]:
    return [name for name in OUTCOMES if name != "pending" or run["counts"][name]]


def _words(name: str) -> str:
    return name.replace("_", " ")


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def _date(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds)) if seconds else "-"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
