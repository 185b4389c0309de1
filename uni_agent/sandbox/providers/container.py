"""What the providers that run container images share: docker, modal and vefaas."""

from __future__ import annotations

import asyncio
import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping

from uni_agent.errors import Fault
from uni_agent.sandbox.build_context import validate_context
from uni_agent.sandbox.image_map import check_reference
from uni_agent.sandbox.ownership import OWNER, is_abandoned
from uni_agent.sandbox.provider import Provider, ProviderConfig, SandboxSpec, Stream

SERIAL = "uni-agent.sandbox"  # a label that finds a sandbox when the request that created it got no answer

LabelFilter = Callable[[Mapping[str, str]], bool]


class ContainerProvider(Provider):
    """A provider whose sandboxes outlive the process that started them, and are found again by their labels."""

    @classmethod
    def validate(cls, spec: SandboxSpec) -> None:
        if spec.image:
            check_reference(spec.image)
        elif spec.build:
            validate_context(spec.build)

    @classmethod
    async def clean(cls, label: str | None, options: ProviderConfig) -> int:
        return await cls.remove_matching(label, options, lambda labels: is_abandoned(labels, label))

    @classmethod
    async def clean_owner(cls, owner: str, label: str, options: ProviderConfig) -> int:
        return await cls.remove_matching(label, options, lambda labels: labels.get(OWNER) == owner)

    @classmethod
    @abstractmethod
    async def remove_matching(cls, label: str | None, options: ProviderConfig, matches: LabelFilter) -> int:
        """Remove the sandboxes of the run `label` (or of any run) whose labels match, and return their number."""

    async def output_of(self, script: str) -> str:
        """Run a short script of the provider's own, and return what it printed."""
        return await read_all(await self.spawn(script))

    async def succeeds(self, script: str) -> bool:
        return await self.output_of(f"{{ {script}; }} >/dev/null && echo yes") == "yes"


async def read_all(stream: Stream) -> str:
    """A process's whole output, without its last newline."""
    try:
        output = b""
        while data := await stream.read():
            output += data
        return output.decode(errors="replace").removesuffix("\n")
    finally:
        await stream.close()


async def finish_creation(request: asyncio.Task[None] | None, timeout: float) -> None:
    """Wait for a request that creates a sandbox. If we did not, it might appear with nobody to stop it."""
    if request:
        with contextlib.suppress(Fault, TimeoutError):
            async with asyncio.timeout(timeout):
                await request


def main_process(lifetime: float) -> list[str]:
    """The command of a container's process 1. It reaps orphans, survives `kill -9 -1`, and exits after `lifetime`.

    Any further arguments are a command that it starts in the background.
    """
    script = (
        '(($#)) && { "$@" & }; trap "" HUP INT QUIT TERM USR1 USR2; exec 3<> <(:); set -m; '
        f"while (((left = {math.ceil(lifetime)} - SECONDS) > 0)); do read -t $left -u 3 & wait $!; done; exit 0"
    )
    return ["bash", "--norc", "-c", script, "uni-agent"]
