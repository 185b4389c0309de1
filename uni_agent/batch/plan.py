"""The selected rows. They are read twice, to validate and to run, so that memory does not grow with the file."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from uni_agent.batch.options import RunOptions
from uni_agent.batch.rows import Rows
from uni_agent.config import Resolver, RolloutConfig
from uni_agent.config.rows import TASK, dig
from uni_agent.errors import BadInput
from uni_agent.results.journal import PlannedRow
from uni_agent.sandbox import SandboxSpec


class Plan:
    """Making one validates every selected row."""

    def __init__(self, data: Rows, options: RunOptions, resolver: Resolver) -> None:
        self._data = data
        self.options = options
        self.resolver = resolver
        self.rows: list[PlannedRow] = []
        self.sandboxes: dict[str, SandboxSpec] = {}  # the first of each provider
        self.first: dict[str, RolloutConfig] = {}  # of each task name
        for uid, place, row in self._select():
            config = resolver.resolve(row, place)
            self.rows.append(PlannedRow(uid, config.instance_id, config.repo))
            self.sandboxes.setdefault(config.sandbox.provider, config.sandbox)
            self.first.setdefault(config.task_name, config)
        if not self.rows:
            raise BadInput(f"{data.name} has no rows. Check that it is the right file.")
        self.data_sha256 = data.sha256()

    def configs(self, uids: set[str]) -> Iterator[tuple[str, RolloutConfig]]:
        for uid, place, row in self._select():
            if uid in uids:
                yield uid, self.resolver.resolve(row, place)

    def _select(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """Each selected row after its uid and its place."""
        options, seen, taken = self.options, Counter[str](), 0
        wanted = set(options.instance_ids)
        for place, row in self._data:
            name = self._instance_id(row)
            seen[name] += 1
            if (not wanted or name in wanted) and taken != options.limit:
                taken += 1
                yield _uid(name, seen), f"{self._data.name}, {place}", row
            if taken == options.limit and wanted <= seen.keys():
                return
        if unknown := sorted(wanted - seen.keys()):
            near = difflib.get_close_matches(unknown[0], seen, n=1)
            fix = f"Did you mean '{near[0]}'?" if near else "Check the spelling."
            raise BadInput(f"--instance-ids: {self._data.name} has no row '{unknown[0]}'. {fix}")

    def _instance_id(self, row: dict[str, Any]) -> str:
        task = dig(row, *TASK.split("."))
        name = dig(task, "metadata", "instance_id")
        if name is None:
            name = dig(self.resolver.config.entries.get(str(dig(task, "name"))), "metadata", "instance_id")
        return str(name)


def _uid(name: str, seen: Counter[str]) -> str:
    """A repeated name gets "#2" and so on. Doubling a name's own "#" keeps the two kinds apart."""
    own = name.replace("#", "##")
    return own if seen[name] == 1 else f"{own}#{seen[name]}"
