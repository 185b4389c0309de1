"""The selected rows. They are read twice, to validate and to run, so that memory does not grow with the file."""

from __future__ import annotations

import difflib
import sys
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any

from uni_agent.batch.options import RunOptions
from uni_agent.batch.rows import Rows
from uni_agent.config import Resolver, RolloutConfig
from uni_agent.config.rows import TASK, dig
from uni_agent.errors import BadInput
from uni_agent.results.journal import PlannedRow
from uni_agent.sandbox import SandboxSpec, load_provider


class Plan:
    """The rows that a run has selected. Creating a plan validates every one of them."""

    def __init__(self, data: Rows, options: RunOptions, resolver: Resolver, only: Container[str] | None = None) -> None:
        self._only = only
        self.left_out: list[str] = []  # the instance ids that `only` lacks
        self._data = data
        self.options = options
        self.resolver = resolver
        self.rows: list[PlannedRow] = []
        self.sandboxes: dict[str, SandboxSpec] = {}  # the first of each provider
        self.first: dict[str, RolloutConfig] = {}  # of each task name
        self.images: dict[str, str] = {}  # by uid, where the provider pulls the image
        for uid, place, row in self.select():
            config = resolver.resolve(row, place)
            self.rows.append(PlannedRow(uid, config.instance_id, config.repo))
            self.sandboxes.setdefault(config.sandbox.provider, config.sandbox)
            if config.sandbox.image and load_provider(config.sandbox.provider).caches_images:
                self.images[uid] = sys.intern(config.sandbox.image)
            self.first.setdefault(config.task_name, config)
        if not self.rows and self.left_out:
            raise BadInput(f"no row of {data.name} has a prediction. Its instance ids are like '{self.left_out[0]}'.")
        if not self.rows:
            raise BadInput(f"{data.name} has no rows. Check that it is the right file.")
        self.data_sha256 = data.sha256()

    def configs(self, uids: set[str]) -> Iterator[tuple[str, RolloutConfig]]:
        for uid, place, row in self.select():
            if uid in uids:
                yield uid, self.resolver.resolve(row, place)

    def require_patch_tasks(self) -> None:
        for name, config in self.first.items():
            if not config.make_task().graded_by_patch:
                raise BadInput(f"tasks of the family '{name}' are graded in the agent's sandbox, and leave no patch.")

    def select(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """Yield (uid, place, row) for each selected row."""
        options, taken, self.left_out = self.options, 0, []
        wanted, seen = set(options.instance_ids), set()
        for uid, name, place, row in with_uids(self._data, self.resolver.config.entries):
            seen.add(name)
            if (wanted and name not in wanted) or taken == options.limit:
                pass
            elif self._only is not None and name not in self._only:
                self.left_out.append(name)
            else:
                taken += 1
                yield uid, f"{self._data.name}, {place}", row
            if taken == options.limit and wanted <= seen:
                return
        if unknown := sorted(wanted - seen):
            near = difflib.get_close_matches(unknown[0], seen, n=1)
            fix = f"Did you mean '{near[0]}'?" if near else "Check the spelling."
            raise BadInput(f"--instance-ids: {self._data.name} has no row '{unknown[0]}'. {fix}")


def with_uids(rows: Rows, entries: Mapping[str, Any]) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """Yield (uid, instance id, place, row) for each row. `entries` is the task config, which may give the id."""
    seen = Counter[str]()
    for place, row in rows:
        task = dig(row, *TASK.split("."))
        name = dig(task, "metadata", "instance_id")
        name = str(dig(entries.get(str(dig(task, "name"))), "metadata", "instance_id") if name is None else name)
        seen[name] += 1
        yield _uid(name, seen), name, place, row


def _uid(name: str, seen: Counter[str]) -> str:
    """A repeated name gets "#2" and so on. Doubling a name's own "#" keeps the two kinds apart."""
    own = name.replace("#", "##")
    return own if seen[name] == 1 else f"{own}#{seen[name]}"
