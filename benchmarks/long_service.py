"""The memory of one Service after 2,000 and after 20,000 rollouts of ReAct, in real sandboxes and with logs on."""

import asyncio
import gc
import re
import sys
import tempfile
from pathlib import Path

import uni_agent
from benchmarks.systems import UniAgent
from tests.support.runs import command_row

MARKS = (2_000, 20_000)


def megabytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


async def measure(model, folder, marks):
    rows = (command_row(f"t{number}", verify="true") for number in range(marks[-1] + 64))
    service = uni_agent.Service({"name": "command"}, base_url=model.base_url, concurrency=64, log_dir=folder)
    async with service:
        finished = 0
        async for rollout in service.rollouts(rows):
            assert rollout.outcome == "resolved", rollout.record
            finished += 1
            model.asked_at.clear()  # the scripted model shares this process
            if finished in marks:
                gc.collect()
                print(f"{finished:>7,} rollouts: {megabytes():.0f} MB, {len(gc.get_objects()):,} objects", flush=True)


if __name__ == "__main__":
    with UniAgent().model(2) as model, tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(model, folder, [*map(int, sys.argv[1:])] or MARKS))
