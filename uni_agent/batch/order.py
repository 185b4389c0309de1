"""The order in which a run starts its rows: long ones first, and those that share an image together."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import heapq
import itertools
import logging
import pickle
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from uni_agent.batch.plan import Plan
from uni_agent.config import RolloutConfig
from uni_agent.results.record import Record
from uni_agent.sandbox import SandboxSpec

MAX_SORTED = 500  # rows that are held in memory to be started first
AHEAD = 8  # rows whose images are pulled before their turn

Row = tuple[str, RolloutConfig]  # after its uid
Expect = Callable[[list[SandboxSpec]], None]
log = logging.getLogger("uni_agent")


class Order:
    def __init__(self, plan: Plan, uids: set[str], earlier: Iterable[Record]) -> None:
        """A row's length is known from its `earlier` rollouts. A long row that started last would end the run alone."""
        self._plan = plan
        lengths = self._lengths = dict[str, float]()
        for record in earlier:
            lengths[record.uid] = max(lengths.get(record.uid, 0), record.working_seconds)
        usual = sum(lengths.values()) / max(len(lengths), 1)
        long = (uid for uid in uids if lengths.get(uid, 0) > usual)
        self._long = set(heapq.nlargest(MAX_SORTED, long, lengths.__getitem__))
        self._rest = uids - self._long
        self._copy: IO[bytes] | None = None
        self._places: dict[str | None, list[tuple[int, int]]] = {}  # by image: each row's offset and size in the copy

    async def group_by_image(self, stack: contextlib.ExitStack) -> None:
        """A file of rows can only be read in order. So if an image's rows lie apart, all go to a temporary file."""
        plan = self._plan
        images = (plan.images.get(row.uid) for row in plan.rows if row.uid in self._rest)
        runs = [image for image, _ in itertools.groupby(filter(None, images))]
        if len(runs) == len(set(runs)):
            return
        self._places = {plan.images.get(row.uid): [] for row in plan.rows if row.uid in self._long}  # pulled already
        try:
            copy = stack.enter_context(tempfile.TemporaryFile(dir=plan.options.log_folder))  # noqa: SIM115
            for uid, place, row in plan.select():
                if uid in self._rest:
                    data = zlib.compress(pickle.dumps((uid, place, row)), 1)
                    self._places.setdefault(plan.images.get(uid), []).append((copy.tell(), copy.write(data)))
                    await asyncio.sleep(0)
            copy.flush()
            self._copy = copy
        except OSError as error:
            with contextlib.suppress(OSError):
                stack.close()
            log.warning("Rows run in the file's order, so an image may be pulled more than once: %s", error)

    def rows(self, expect: Expect) -> Iterator[Row]:
        """Before each row, `expect` is told of its images and of those of the next few rows."""
        rows = self._in_order()
        if len(set(self._plan.images.values())) < 2:
            yield from rows
            return
        window, told = deque(itertools.islice(rows, AHEAD)), list[str | None]()
        while window:
            window.extend(itertools.islice(rows, 1))
            specs = {spec.image: spec for _, row in window for spec in (row.grading_sandbox, row.sandbox) if spec.image}
            if told != list(specs):
                told = list(specs)
                expect([dataclasses.replace(spec, build=None) for spec in specs.values()])
            yield window.popleft()

    def _in_order(self) -> Iterator[Row]:
        if self._long:
            yield from sorted(self._plan.configs(self._long), key=lambda pair: -self._lengths[pair[0]])
        if not self._copy:
            yield from self._plan.configs(self._rest)
            return
        for offset, size in itertools.chain.from_iterable(self._places.values()):
            self._copy.seek(offset)
            uid, place, row = pickle.loads(zlib.decompress(self._copy.read(size)))
            yield uid, self._plan.resolver.resolve(row, place)
