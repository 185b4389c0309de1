"""A gateway in a child process. It reads its settings from standard input, and stops when that is closed."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import AsyncIterator
from typing import BinaryIO

import orjson

from uni_agent.errors import BadInput
from uni_agent.gateway import Gateway, Settings
from uni_agent.limits import collect_cycles_rarely, lift_file_limit
from uni_agent.log_forwarding import forward_log
from uni_agent.service.gateways.pool import Running

STOP_TIMEOUT = 5


@contextlib.asynccontextmanager
async def gateway_process(settings: Settings) -> AsyncIterator[Running]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", __name__),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C is for the run, which still needs its gateways while it stops
    )
    assert process.stdin and process.stdout
    timeout = 0
    try:
        process.stdin.write(orjson.dumps(dataclasses.asdict(settings)) + b"\n")
        answer = orjson.loads(await process.stdout.readline() or b"{}")
        if "url" not in answer:
            raise BadInput(answer.get("error") or f"a gateway ended with status {await process.wait()} as it started.")
        timeout = STOP_TIMEOUT
        yield Running(answer["url"], lambda: _pass_on_log(process))
    finally:
        process.stdin.close()
        try:
            async with asyncio.timeout(timeout):
                await process.wait()
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


async def _pass_on_log(process: asyncio.subprocess.Process) -> None:
    """Log the gateway's messages in this process, until it ends."""
    assert process.stdout
    async for line in process.stdout:
        if line.endswith(b"\n"):
            level, message = orjson.loads(line)
            logging.getLogger("uni_agent.gateway").log(level, "gateway: %s", message)
    await process.wait()


@contextlib.asynccontextmanager
async def serving(gateway: Gateway) -> AsyncIterator[str]:
    """Run one of a pool's gateways in a process that it has to itself. Yields its URL."""
    lift_file_limit()
    log = logging.getLogger("uni_agent.gateway")
    log.setLevel(logging.ERROR)  # the run has given the template's warnings, once
    async with gateway:
        log.setLevel(logging.WARNING)
        yield gateway.url


async def _serve(settings: Settings, answers: BinaryIO) -> None:
    try:
        async with serving(Gateway(settings)) as url:
            answers.write(orjson.dumps({"url": url}) + b"\n")
            forward_log(lambda *entry: answers.write(orjson.dumps(entry) + b"\n"))
            await asyncio.to_thread(sys.stdin.buffer.read)
    except BadInput as problem:
        answers.write(orjson.dumps({"error": str(problem)[:4000]}) + b"\n")


def _main() -> None:
    import uvloop

    collect_cycles_rarely()
    with open(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(2, 1)  # so that what a library prints does not mix with the answers
        uvloop.run(_serve(Settings(**orjson.loads(sys.stdin.buffer.readline())), answers))


if __name__ == "__main__":
    _main()
