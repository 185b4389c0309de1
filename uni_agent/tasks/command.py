"""The task family `command`: three bash scripts, and exit status 0 of `verify` is resolved."""

from __future__ import annotations

import contextlib
import math
import secrets

from pydantic import field_validator

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import FileError, Sandbox
from uni_agent.sandbox.quoting import quote
from uni_agent.tasks import leftovers
from uni_agent.tasks.base import Grade, Task, TaskMetadata

WORKDIR = "/testbed"
ENTER = f"[ -d {WORKDIR} ] || mkdir -p {WORKDIR}; cd {WORKDIR} || exit\n"
# The reward's file has no name: it is an open file that only `verify` and its children hold. A job that the agent left
# running could still open it through /proc, so such jobs are stopped first.
WITH_REWARD = r"""exec 19>{path}; rm -f {path}; export REWARD_FILE=/dev/fd/19
( eval {verify} ); status=$?
read -r -d '' -n 200 reward <"$REWARD_FILE"; printf '{mark}%s\0' "$reward"; exit $status"""


class CommandMetadata(TaskMetadata):
    setup: str = ""
    verify: str
    solution: str | None = None
    keep_processes: bool | None = None  # the agent's, for `verify`. Unset: yes, unless it has a $REWARD_FILE

    @field_validator("verify")
    @classmethod
    def _not_blank(cls, script: str) -> str:
        if not script.strip():
            raise ValueError("is empty, so every rollout would pass. Give a script that exits 0 only on success.")
        return script


class CommandTask(Task[CommandMetadata]):
    Config = CommandMetadata
    answer_fields = frozenset({"verify"})

    _images_processes: frozenset[str] = frozenset()
    _services: frozenset[str] = frozenset()  # the processes that `setup` left running

    def has_solution(self) -> bool:
        return self.metadata.solution is not None

    @property
    def _has_reward_file(self) -> bool:
        return "REWARD_FILE" in self.metadata.verify + self.metadata.setup

    @property
    def _stops_processes(self) -> bool:
        keep = self.metadata.keep_processes
        return self._has_reward_file if keep is None else not keep

    async def prepare(self, sandbox: Sandbox) -> None:
        sandbox.workdir = WORKDIR
        self._images_processes = await self._processes(sandbox)
        if self.metadata.setup or sandbox.provider.known_folder != WORKDIR:
            await self._must_run(sandbox, "setup", self.metadata.setup)
        self._services = await self._processes(sandbox) - self._images_processes

    async def _processes(self, sandbox: Sandbox) -> frozenset[str]:
        return await leftovers.running(sandbox) if self._stops_processes else frozenset()

    async def solve(self, sandbox: Sandbox) -> str | None:
        script, path = self.metadata.solution or "", _temporary_path()
        await self._must_run(sandbox, "solution", f"export ANSWER_FILE={path}\n{script}")
        if "ANSWER_FILE" not in script:
            return None
        with contextlib.suppress(FileError):
            return (await sandbox.read_file(path)).decode(errors="replace")
        return None

    async def grade(self, sandbox: Sandbox, patch: bytes | None) -> Grade:
        stopped = self._stops_processes and await self._stop_agents_processes(sandbox)
        answer = quote(self.answer.replace("\0", ""))
        script = f'export ANSWER_FILE={_temporary_path()}; printf %s {answer} 2>/dev/null >"$ANSWER_FILE"\n{ENTER}'
        mark = f"reward-{secrets.token_hex(8)}="
        if self._has_reward_file:
            script += WITH_REWARD.format(path=_temporary_path(), verify=quote(self.metadata.verify), mark=mark)
        else:
            script += self.metadata.verify
        done = await sandbox.exec(script, timeout=self.options.eval_timeout)
        output, _, written = done.output.partition(mark.encode())
        reward, flags = _reward(written.partition(b"\0")[0])
        flags += ("processes_stopped",) * (stopped and not done.ok)
        return Grade(done.ok, reward, done.timed_out, output, flags, {"exit_status": done.status})

    async def _stop_agents_processes(self, sandbox: Sandbox) -> bool:
        """Returns whether there was more than its idle shell."""
        found = await leftovers.find(sandbox, self._images_processes, self._services)
        left = await leftovers.stop(sandbox, found, self._images_processes, self._services)
        if left.forking and not self._services:
            raise Wrecked("reward_tampering", "a process that the agent left running cannot be stopped")
        return found.busy

    async def _must_run(self, sandbox: Sandbox, name: str, script: str) -> None:
        done = await sandbox.exec(ENTER + script, timeout=self.options.eval_timeout, tidy=not script)
        if not done.ok:
            how = "passed eval_timeout" if done.timed_out else f"exited with status {done.status}"
            raise Fault(Kind.SETUP_FAILED, f"the script `{name}` {how}: {done.tail()}")


def _temporary_path() -> str:
    return f"/tmp/.uni-agent-{secrets.token_hex(8)}"


def _reward(written: bytes) -> tuple[float | None, tuple[str, ...]]:
    """The partial reward, if `verify` wrote one, and a flag if what it wrote is not one finite number."""
    with contextlib.suppress(ValueError):
        if math.isfinite(reward := float(written.decode("utf-8-sig"))):
            return reward, ()
    return None, ("unreadable_reward",) if written.strip() else ()
