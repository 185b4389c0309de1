"""The list of checks, and helpers for writing them."""

from __future__ import annotations

import asyncio
import reprlib
from collections.abc import Awaitable, Callable

from uni_agent.sandbox.provider import SandboxSpec
from uni_agent.sandbox.sandbox import Sandbox

Check = Callable[[SandboxSpec], Awaitable[None]]
CHECKS: dict[str, Check] = {}
PATIENCE = 120  # seconds to wait for something that normally takes a moment


def check(function: Check) -> Check:
    CHECKS[function.__name__] = function
    return function


def in_a_sandbox(function: Callable[[Sandbox], Awaitable[None]]) -> Check:
    async def run(spec: SandboxSpec) -> None:
        async with Sandbox(spec) as sandbox:
            await function(sandbox)

    run.__name__ = function.__name__
    return check(run)


def expect(what: str, got: object, wanted: object = True) -> None:
    if got != wanted:
        raise AssertionError(f"{what}: expected {reprlib.repr(wanted)}, got {reprlib.repr(got)}")


async def eventually(sandbox: Sandbox, what: str, test: str) -> None:
    """Wait until the bash `test` succeeds."""
    deadline = asyncio.get_running_loop().time() + PATIENCE
    while not (await sandbox.exec(test)).ok:
        expect(what, asyncio.get_running_loop().time() < deadline)
        await asyncio.sleep(0.05)
