"""Why rollouts with a verdict were not resolved, by what can be seen of them. One rollout may show several signs."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from uni_agent.results import layout
from uni_agent.results.folder import open_inside
from uni_agent.results.record import Outcome, Record, Stop

GROUPS = {
    "no_patch": "No patch",
    "limit_reached": "A limit was reached",
    "target_tests_fail": "The target tests still fail",
    "other_tests_broken": "Other tests were broken",
    "loop": "A loop of repeated calls",
    "unreadable_calls": "Unreadable tool calls",
    "other": "None of these",
}
LIMITS = {Stop.MAX_STEPS, Stop.MAX_TOKENS, Stop.CONTEXT, Stop.TIMEOUT_BUDGET, Stop.RUN_TIMEOUT}
LIMIT_FLAGS = {"out_of_memory", "too_many_processes", "out_of_disk"}
LONGEST_CYCLE, REPEATS = 3, 4


class LoopWatch:
    """Notices when an agent's steps make the same calls, or a cycle of up to three steps, four times in a row."""

    def __init__(self) -> None:
        self._latest: deque[Hashable] = deque(maxlen=LONGEST_CYCLE)
        self._streaks = [0] * LONGEST_CYCLE  # by the cycle's length, the steps in a row that repeated an earlier one

    def is_loop(self, calls: Hashable) -> bool:
        for back, earlier in enumerate(self._latest):
            self._streaks[back] = self._streaks[back] + 1 if earlier == calls else 0
        self._latest.appendleft(calls)
        return any(streak >= (back + 1) * (REPEATS - 1) for back, streak in enumerate(self._streaks))


def signs_in_grade(details: Mapping[str, Any]) -> list[str]:
    """From the details of a task that has SWE-bench's two lists of tests."""
    lists = {"target_tests_fail": details.get("FAIL_TO_PASS"), "other_tests_broken": details.get("PASS_TO_PASS")}
    failed = details.get("failed_tests") or ()
    return [sign for sign, tests in lists.items() if isinstance(tests, Mapping) and not tests.keys().isdisjoint(failed)]


def groups(log_dir: Path | None, verdicts: Sequence[Record]) -> list[dict[str, Any]]:
    """Each group that has a rollout, with its size and one example."""
    counts = Counter[str]()
    examples: dict[str, str] = {}
    for record in verdicts:
        for name in groups_of(log_dir, record):
            counts[name] += 1
            examples.setdefault(name, record.log_id)
    return [
        {"group": name, "meaning": GROUPS[name], "count": counts[name], "log_id": examples[name]}
        for name in GROUPS
        if counts[name]
    ]


def groups_of(log_dir: Path | None, record: Record) -> set[str]:
    if not record.has_verdict or record.outcome is Outcome.RESOLVED:
        return set()
    if record.signs is None and log_dir:
        record.signs = _signs_of_older_record(log_dir, record)  # kept, because the viewer asks at each update
    found = set(record.signs or ())
    if "empty_patch" in record.flags:
        found = found - {"target_tests_fail", "other_tests_broken"} | {"no_patch"}
    if record.stop_reason in LIMITS or record.outcome is Outcome.TIMEOUT or LIMIT_FLAGS.intersection(record.flags):
        found.add("limit_reached")
    if "unreadable_call" in record.flags:
        found.add("unreadable_calls")
    return found & GROUPS.keys() or {"other"}


def _signs_of_older_record(log_dir: Path, record: Record) -> list[str]:
    """The first release stored no signs, but its grade.json has the tests."""
    try:
        with open_inside(log_dir, record.log_id, layout.GRADE) as file:
            return signs_in_grade(orjson.loads(file.read()))
    except (OSError, ValueError, AttributeError):
        return []
