"""Runs work from a stream of any length, a bounded amount at a time."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, TypeVar

Given = TypeVar("Given")
Made = TypeVar("Made")


async def as_finished(
    inputs: AsyncGenerator[Given, None], run: Callable[[Given], Coroutine[Any, Any, Made]], width: int
) -> AsyncGenerator[Made, None]:
    """Yield `run(input)` for each input, in the order that they finish.

    Up to `width` run at once, also while the reader is busy, until as many results again wait to be read. After an
    exception nothing more is started, and it is raised once the rest has been yielded. Closing cancels what runs.
    """
    running: set[asyncio.Task[Any]] = set()
    done: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
    places, unread = asyncio.Semaphore(width), asyncio.Semaphore(2 * width)

    def start(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        running.add(task := asyncio.create_task(work))
        task.add_done_callback(done.put_nowait)
        return task

    async def feed() -> None:
        async with contextlib.aclosing(inputs):
            async for each in inputs:
                await unread.acquire()
                await places.acquire()
                start(run(each)).add_done_callback(lambda _: places.release())

    feeder, failed = start(feed()), None
    try:
        while running:
            running.remove(task := await done.get())
            if task is feeder and task.cancelled():
                continue
            if task.cancelled() or task.exception():
                failed = failed or task
                feeder.cancel()
            elif task is not feeder:
                yield task.result()
                unread.release()
        if failed:
            failed.result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
