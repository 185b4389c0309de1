"""The task family `command`: three bash scripts, and exit status 0 of `verify` is resolved."""

from __future__ import annotations

from pydantic import field_validator

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import Sandbox
from uni_agent.tasks.base import Grade, Task, TaskMetadata

WORKDIR = "/testbed"
ENTER = f"[ -d {WORKDIR} ] || mkdir -p {WORKDIR}; cd {WORKDIR} || exit\n"


class CommandMetadata(TaskMetadata):
    setup: str = ""
    verify: str
    solution: str | None = None

    @field_validator("verify")
    @classmethod
    def _not_blank(cls, script: str) -> str:
        if not script.strip():
            raise ValueError("is empty, so every rollout would pass. Give a script that exits 0 only on success.")
        return script


class CommandTask(Task[CommandMetadata]):
    Config = CommandMetadata
    answer_fields = frozenset({"verify"})

    def has_solution(self) -> bool:
        return self.metadata.solution is not None

    async def prepare(self, sandbox: Sandbox) -> None:
        sandbox.workdir = WORKDIR
        if self.metadata.setup or sandbox.provider.known_folder != WORKDIR:
            await self._must_run(sandbox, "setup", self.metadata.setup)

    async def solve(self, sandbox: Sandbox) -> None:
        await self._must_run(sandbox, "solution", self.metadata.solution or "")

    async def grade(self, sandbox: Sandbox, patch: bytes | None) -> Grade:
        done = await sandbox.exec(ENTER + self.metadata.verify, timeout=self.options.eval_timeout)
        return Grade(done.ok, timed_out=done.timed_out, output=done.output, details={"exit_status": done.status})

    async def _must_run(self, sandbox: Sandbox, name: str, script: str) -> None:
        done = await sandbox.exec(ENTER + script, timeout=self.options.eval_timeout, tidy=not script)
        if not done.ok:
            how = "passed eval_timeout" if done.timed_out else f"exited with status {done.status}"
            raise Fault(Kind.SETUP_FAILED, f"the script `{name}` {how}: {done.tail()}")
