"""The driver's side of `uni-agent status` and `uni-agent stop`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from uni_agent.results.live import LiveFiles
from uni_agent.service.service import Service

log = logging.getLogger("uni_agent")
INTERVAL = 0.5


@contextlib.asynccontextmanager
async def live_control(service: Service) -> AsyncIterator[None]:
    if not (log_dir := service.options.log_folder):
        yield
        return
    files = LiveFiles(log_dir, service.options.run_id)
    files.remove()  # what a killed launch left
    task = asyncio.create_task(_serve(service, files))
    try:
        yield
    finally:
        task.cancel()
        files.remove()


async def _serve(service: Service, files: LiveFiles) -> None:
    while True:
        await asyncio.sleep(max(INTERVAL, len(service.activity.running) / 2000))
        with contextlib.suppress(OSError):  # a full disk or a deleted folder is the journal's to report
            files.write_status(service.activity.snapshot())
        with contextlib.suppress(OSError):
            for instance_id in files.take_stop_requests():
                log.info("Stopping %d rollouts of %r, as asked.", service.stop(instance_id), instance_id[:200])
