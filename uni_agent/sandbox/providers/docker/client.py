"""The `docker` command-line client, or a compatible one such as `podman`."""

from __future__ import annotations

import os
import shutil

from uni_agent.errors import BadInput
from uni_agent.sandbox.providers.programs import Program
from uni_agent.sandbox.sharing import once


def has_flag(words: tuple[str, ...], *flags: str) -> bool:
    return any(word.partition("=")[0] in flags for word in words)


class Client(Program):
    def require(self) -> None:
        if not shutil.which(self.program):
            raise BadInput(
                f"the docker provider needs `{self.program}`, which is not on PATH. Install Docker or Podman, name the "
                "program in sandbox.sandbox_kwargs.docker_binary, or use --set sandbox.provider=local."
            )

    async def address(self) -> str:
        """Where the program finds its daemon, by DOCKER_HOST or its context. Empty for Podman's own program."""

        async def find() -> str:
            answer = await self.run("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
            return answer.text if answer.ok and "://" in answer.text else ""

        return await once(
            ("docker address", self.program, *map(os.environ.get, ("DOCKER_HOST", "DOCKER_CONTEXT"))), find
        )
