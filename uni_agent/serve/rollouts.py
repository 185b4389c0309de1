"""The rollouts that clients have asked for, by id, within the server's limits."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass

import orjson

from uni_agent.errors import as_fault
from uni_agent.serve.options import ServeOptions
from uni_agent.service.item import Item, Result
from uni_agent.service.rollout import Rollout
from uni_agent.service.service import Service

log = logging.getLogger("uni_agent")
MAX_QUEUED_BYTES = 2 << 30  # of the requests of unfinished rollouts


class Full(Exception):
    """A limit has been reached. The message says which, and what to do."""


@dataclass
class Submitted:
    task: asyncio.Task[None]
    request_bytes: int
    result: bytes | None = None  # as JSON


class Rollouts:
    """A result that nobody has read is never dropped. One that has been read goes when its room is needed."""

    def __init__(self, service: Service, options: ServeOptions) -> None:
        self._service = service
        self._options = options
        self._all: dict[str, Submitted] = {}
        self._read: dict[str, None] = {}  # oldest first
        self._unfinished = self._request_bytes = self._result_bytes = 0

    def get(self, rollout_id: str) -> Submitted | None:
        return self._all.get(rollout_id)

    def start(self, rollout_id: str, item: Item, request_bytes: int) -> None:
        options = self._options
        if self._request_bytes > MAX_QUEUED_BYTES:
            raise Full(
                f"the queue is full: the requests of the {self._unfinished} unfinished rollouts have reached the limit "
                f"of {MAX_QUEUED_BYTES >> 30} GiB. Send this one again when some are done."
            )
        if self._unfinished >= options.concurrency + options.max_queued:
            raise Full(
                f"the queue is full: {self._unfinished} rollouts are unfinished. Send this one again when some are "
                f"done, or raise --max-queued ({options.max_queued})."
            )
        while self._read and self._results_are_full():
            self._forget(next(iter(self._read)))
        if self._results_are_full():
            raise Full(
                f"{len(self._all) - self._unfinished} results wait to be read. GET or DELETE some, or raise "
                f"--max-results ({options.max_results}) or --max-results-mb ({options.max_results_mb})."
            )
        self._all[rollout_id] = Submitted(asyncio.create_task(self._run(rollout_id, item)), request_bytes)
        self._unfinished += 1
        self._request_bytes += request_bytes

    def mark_read(self, rollout_id: str) -> None:
        self._read[rollout_id] = None

    async def delete(self, rollout_id: str) -> None:
        """Returns once its sandbox is gone."""
        task = self._forget(rollout_id).task
        task.cancel()
        await asyncio.wait([task])

    def _results_are_full(self) -> bool:
        count, options = len(self._all) - self._unfinished, self._options
        return count >= options.max_results or self._result_bytes >= options.max_results_mb * 10**6

    def _forget(self, rollout_id: str) -> Submitted:
        self._read.pop(rollout_id, None)
        submitted = self._all.pop(rollout_id)
        if submitted.result is None:
            self._no_longer_unfinished(submitted)
        else:
            self._result_bytes -= len(submitted.result)
        return submitted

    def _no_longer_unfinished(self, submitted: Submitted) -> None:
        self._unfinished -= 1
        self._request_bytes -= submitted.request_bytes

    async def _run(self, rollout_id: str, item: Item) -> None:
        submitted = self._all[rollout_id]
        try:
            body = _as_json(await self._service.submit(item))
        except Exception as error:  # whatever it is, the client must not wait for ever
            log.exception("Rollout %r failed.", rollout_id)
            (record := item.new_record(1)).set_error(as_fault(error))
            body = _as_json(Result(record))
        if self._all.get(rollout_id) is submitted:
            submitted.result = body
            self._no_longer_unfinished(submitted)
            self._result_bytes += len(body)


def _as_json(result: Result) -> bytes:
    rollout = Rollout.of(result)
    patch = None if rollout.patch is None else rollout.patch.decode(errors="replace")
    return orjson.dumps({"status": "done", **vars(rollout), "patch": patch})
