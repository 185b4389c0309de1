"""The rows of a run's table of rollouts. A page that already has them is sent only those that have changed."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uni_agent.results import causes, failures
from uni_agent.results.record import Record

KEPT_VERSIONS = 1000  # a page that is further behind gets all rows again
COLUMNS = (
    "log_id instance_id rollout_index repo outcome stop_reason error_kind error flags attempts steps tokens seconds"
    " cost cause failures"
)


class Table:
    def __init__(self) -> None:
        self._states: list[tuple[Record, bool]] = []  # each rollout's record, and whether it is running
        self._updates = 0
        self._changed_in: list[int] = []  # for each rollout, the update that last changed it
        self._update_of: OrderedDict[str, int] = OrderedDict()  # by version

    def update(self, version: str, records: Sequence[Record], running: set[str]) -> None:
        states = [(record, record.log_id in running) for record in records]
        self._updates += 1
        if [record.log_id for record in records] != [record.log_id for record, _ in self._states]:  # a new plan
            self._changed_in = [self._updates] * len(states)
            self._update_of.clear()
        else:
            for at, (old, new) in enumerate(zip(self._states, states, strict=True)):
                if old != new:
                    self._changed_in[at] = self._updates
        self._states = states
        self._update_of[version] = self._updates
        if len(self._update_of) > KEPT_VERSIONS:
            self._update_of.popitem(last=False)

    def since(self, known: str, log_dir: Path) -> dict[str, Any]:
        """The rows that have changed after the version `known`. With `partial` false, they are all rows."""
        seen = self._update_of.get(known, 0)
        changed = (state for state, update in zip(self._states, self._changed_in, strict=True) if update > seen)
        return {"columns": COLUMNS.split(), "rows": [_row(log_dir, *state) for state in changed], "partial": seen > 0}


def _row(log_dir: Path, record: Record, running: bool) -> list[Any]:
    if running:  # what an earlier launch recorded no longer holds
        record = Record(record.uid, record.instance_id, record.rollout_index, record.log_id, repo=record.repo)
    return [
        *(record.log_id, record.instance_id, record.rollout_index, record.repo),
        *("running" if running else record.outcome, record.stop_reason),
        *(record.error_kind, record.error, record.flags, record.attempts, record.steps),
        *(record.prompt_tokens + record.completion_tokens, record.seconds.get("total")),
        *(record.usage.cost, causes.cause_of(record), sorted(failures.groups_of(log_dir, record))),
    ]
