"""`uni_agent.run`: a whole run from one blocking call."""

from __future__ import annotations

import asyncio
import concurrent.futures
from typing import Any

from uni_agent.batch.job import Job
from uni_agent.batch.launch import BatchRunner


def new_loop() -> asyncio.AbstractEventLoop:
    import uvloop

    return uvloop.new_event_loop()


def run_blocking(rows: Any, task_config: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """The run has a thread and a loop of its own, so that it also works where a loop is running, as in a notebook."""
    on_event = keywords.pop("on_event", None)
    launch = BatchRunner(Job.of({"data_path": rows, "task_config": task_config, **keywords}), on_event)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner(loop_factory=new_loop)
        loop = thread.submit(runner.get_loop).result()
        task = loop.create_task(launch.run())
        try:
            return thread.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
        finally:
            thread.submit(runner.close)
