"""The long-lived core: rollouts in, records out, under the concurrency limit and the retry rules."""

from __future__ import annotations

import asyncio
import contextlib
import random
import time

from uni_agent.errors import Fault
from uni_agent.results.recorder import Recorder
from uni_agent.service.attempt import set_error
from uni_agent.service.item import Attempt, Executor, Item, Result, SessionSource


class Runner:
    def __init__(
        self, executor: Executor, *, concurrency: int, attempts: int = 3, sessions: SessionSource | None = None
    ) -> None:
        self._executor = executor
        self._slots = asyncio.Semaphore(concurrency)
        self._attempts = attempts
        self._sessions = sessions
        self._endpoint_proven = False

    async def submit(self, item: Item, sessions: SessionSource | None = None) -> Result:
        """The rollout's verdict, or its last fault. A verdict is never tried again: that would be best-of-n."""
        async with self._slots:
            number = 0
            while True:
                number += 1
                attempt = Attempt(item, number, self._attempts, sessions or self._sessions, self._endpoint_proven)
                result = await self._run(attempt)
                self._endpoint_proven |= result.record.steps > 0 and not item.saved
                if not result.fault or not result.fault.policy.retry or number >= self._attempts:
                    return result
                await asyncio.sleep(min(0.25 * 2**number, 30) * random.uniform(0.5, 1))

    async def _run(self, attempt: Attempt) -> Result:
        try:
            return await self._executor.run(attempt)
        except Fault as fault:  # the worker is gone, and could not say so in the log itself
            record = attempt.item.new_record(attempt.number)
            record.finished_at = time.time()
            set_error(record, fault)
            with contextlib.suppress(OSError), contextlib.closing(Recorder(attempt.item.folder, record)) as recorder:
                recorder.log(f"error {fault.kind}", fault.message)
            return Result(record, fault)
