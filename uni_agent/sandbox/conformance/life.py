"""Checks of how sandboxes start and end."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import pickle
import sys
import time
from collections.abc import AsyncIterator
from subprocess import PIPE

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.conformance.base import PATIENCE, check, expect, in_a_sandbox
from uni_agent.sandbox.ownership import OWNER
from uni_agent.sandbox.provider import SandboxSpec, load_provider
from uni_agent.sandbox.sandbox import Sandbox


@check
async def isolation(spec: SandboxSpec) -> None:
    async with Sandbox(spec) as first, Sandbox(spec) as second:
        await first.write_file("/tmp/mine", b"")
        expect("another sandbox's file is seen", (await second.exec("[ -e /tmp/mine ]")).ok, False)


@check
async def missing_image(spec: SandboxSpec) -> None:
    try:
        async with Sandbox(dataclasses.replace(spec, image="uni-agent-conformance/absent")):
            kind = None
    except Fault as fault:
        kind = fault.kind
    expect("the kind of fault", kind, Kind.IMAGE_MISSING)


@in_a_sandbox
async def death_in_mid_command(sandbox: Sandbox) -> None:
    kind = None
    try:
        async with asyncio.timeout(PATIENCE), sandbox.start_process("echo started; sleep 999") as process:
            await process.read()
            await sandbox.provider.stop()
            await process.drain(lambda _: None)
    except Fault as fault:
        kind = fault.kind
    expect("the kind of fault", kind, Kind.SANDBOX_DIED)


@check
async def cleanup(spec: SandboxSpec) -> None:
    """`clean` removes exactly the one sandbox that a killed process left running."""
    spec = dataclasses.replace(spec, label=f"conformance-{os.urandom(6).hex()}")
    provider = load_provider(spec.provider)
    async with _another_process(spec):
        expect("sandboxes cleaned from a living process", await provider.clean(spec.label, spec.options), 0)
    async with Sandbox(dataclasses.replace(spec, label=f"{spec.label}-other")) as other:
        expect("sandboxes cleaned for another label", await provider.clean(spec.label[:-1], spec.options), 0)
        expect("sandboxes that the killed process left", await provider.clean(spec.label, spec.options), 1)
        expect("another run's sandbox works", (await other.exec("true")).ok)


@check
async def cleanup_of_one_worker(spec: SandboxSpec) -> None:
    """`clean_owner` removes a dead worker's sandbox, given only its arguments, and spares the rest of the run."""
    spec = dataclasses.replace(spec, label=f"conformance-{os.urandom(6).hex()}")
    provider = load_provider(spec.provider)
    async with _another_process(spec) as owner:
        pass
    async with Sandbox(spec) as mine:
        await provider.clean_owner(owner, spec.label, spec.options)
        expect("a living worker's sandbox works", (await mine.exec("true")).ok)
    expect("sandboxes that are left of the dead worker", await provider.clean(spec.label, spec.options), 0)


@contextlib.asynccontextmanager
async def _another_process(spec: SandboxSpec) -> AsyncIterator[str]:
    """A process that has one sandbox running, and is killed when the block ends. Gives its owner label."""
    driver = await asyncio.create_subprocess_exec(
        sys.executable, "-c", f"import asyncio, {__name__} as life; asyncio.run(life._drive())",
        stdin=PIPE, stdout=PIPE, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )  # fmt: skip
    assert driver.stdin and driver.stdout
    try:
        driver.stdin.write(pickle.dumps(spec))
        state, _, owner = (await driver.stdout.readline()).decode().strip().partition(" ")
        expect("the other process", state, "running")
        yield owner
    finally:
        with contextlib.suppress(ProcessLookupError):
            driver.kill()
        await driver.communicate()


async def _drive() -> None:
    """Stop some sandboxes, cancel others at several points of their start, and keep the last one running."""
    spec = pickle.load(sys.stdin.buffer)

    async def use() -> None:
        async with Sandbox(spec):
            pass

    await use()
    began = time.monotonic()
    await use()
    took = time.monotonic() - began
    for share in (0, 0.1, 0.3, 0.6):
        starting = asyncio.create_task(use())
        await asyncio.sleep(took * share)
        starting.cancel()
        await asyncio.wait([starting])
    async with Sandbox(spec) as last:
        print("running", last.provider.labels[OWNER], flush=True)
        await asyncio.to_thread(sys.stdin.read)
