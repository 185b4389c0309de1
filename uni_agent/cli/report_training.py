"""`uni-agent report` for a training run: one line for each step."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from uni_agent.cli import text

if TYPE_CHECKING:
    from uni_agent.results.journal import Run

HEADS = ["Step", "Rollouts", "Reward", "Resolved", "No variance", "Turns", "Sampled", "Length", "Longest", "Errors"]
KEY = (
    "Errors are in no mean. No variance: the share of groups whose rewards are all equal.",
    "Turns, Sampled (tokens) and Length (of the trajectory, in tokens) are means.",
    "Add --step NAME for the whole report of one step, with the causes of its errors.",
)


def show(run: Run, live: bool, as_json: bool) -> int:
    from uni_agent.results.training_steps import training_figures

    figures = training_figures(run, live)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        text.show(_lines(figures))
    return 0


def _lines(run: dict[str, Any]) -> Iterator[str]:
    cause = f" ({text.cut(run['stopped'], 400)})" if run["stopped"] else ""
    yield f"Training run {run['run_id']}: {run['state']}{cause}"
    yield f"{run['planned']:,} rollouts of {run['num_prompts']:,} prompts, model {run['model']}"
    if not (steps := run["by_step"]):
        return
    yield ""
    yield from text.table([HEADS, *map(_row, steps)])
    for title, key in (("Stop reasons", "stop_reasons"), ("Errors by kind", "errors")):
        totals = sum((Counter(step[key]) for step in steps), Counter[str]())
        names = [name for name, _ in totals.most_common()]
        if rows := [[step["name"], *(step[key].get(name, 0) for name in names)] for step in steps if step[key]]:
            yield ""
            yield from text.table([[title, *names], *rows])
    yield from ("", *KEY)


def _row(step: dict[str, Any]) -> list[object]:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    return [
        *(step["name"], step["rollouts"], shown(step["reward"], ".3f")),
        *(shown(step[name], ".1%") for name in ("resolve_rate_graded", "no_variance")),
        shown(step["turns"]["mean"], ".1f"),
        *(shown(step[name]["mean"], ",.0f") for name in ("sampled_tokens", "trajectory_tokens")),
        *(step["trajectory_tokens"]["max"], step["counts"]["error"]),
    ]
