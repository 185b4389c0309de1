"""What a shell call costs on the docker provider, against starting bash on the host. The aim is under four times.

    python -m benchmarks.docker_shell [IMAGE]

With an image, it uses the daemon that `docker` finds. With none, it starts the tests' podman.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from unittest import mock

from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.sandbox.shell import Shell

CALLS = 300


async def _compare(image: str) -> dict:
    """The three take turns, so that a busy machine slows all alike."""
    async with Sandbox(SandboxSpec("docker", image, lifetime=600, label="benchmark")) as sandbox:
        shell = Shell(sandbox)

        async def on_the_host() -> None:
            subprocess.run(["bash", "-c", "echo x"], capture_output=True, check=True)

        async def in_the_shell(command: str) -> None:
            assert (await shell.run(command, timeout=60, limit=1000)).output == b"x\n"

        works = {
            "host_bash_ms": on_the_host,
            "shell_call_ms": lambda: in_the_shell("echo x"),
            "shell_call_with_a_program_ms": lambda: in_the_shell("/bin/echo x"),
        }
        times: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(CALLS):
            for name, work in works.items():
                began = time.perf_counter()
                await work()
                times[name].append(time.perf_counter() - began)
    medians = {name: round(1000 * statistics.median(each), 3) for name, each in times.items()}
    return {"calls": CALLS, **medians, "ratio": round(medians["shell_call_ms"] / medians["host_bash_ms"], 2)}


def measure(image: str | None = None) -> dict:
    if image:
        return asyncio.run(_compare(image))
    from tests.support.podman import DEBIAN, podman

    with mock.patch.dict(os.environ, podman().env):
        return asyncio.run(_compare(DEBIAN))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:2]), indent=1))
