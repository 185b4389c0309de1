"""Run a task's tests and read their reward, in the agent's sandbox or in a separate one."""

from __future__ import annotations

import asyncio
import dataclasses
import stat
from collections.abc import Awaitable, Callable, Sequence

from uni_agent import retries
from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import ExecResult, Sandbox, SandboxSpec
from uni_agent.tasks.base import Grade
from uni_agent.tasks.harbor import artifacts, reward
from uni_agent.tasks.harbor.archive import Tree, unpack
from uni_agent.tasks.harbor.environment import Environment
from uni_agent.tasks.harbor.guard import LOGS, TEST_OUTPUT, Guard
from uni_agent.tasks.harbor.metadata import fill, hide_granted, tail
from uni_agent.tasks.harbor.staging import as_root, upload

KILLED_BY_SIGNAL = (137, 143)
SANDBOX_TRIES = 3


class VerifierUnavailable(Fault):
    """The verifier's own sandbox failed. The agent is not to blame, and gets no new attempt for it."""


class Verifier:
    """Raises a Fault of the kind `grading_failed` if the tests give no reward."""

    def __init__(self, environment: Environment, tests: str | None, timeout: float) -> None:
        self.environment = environment
        self._tests = tests
        self._timeout = timeout
        self.output = b""

    async def run_shared(self, sandbox: Sandbox, guard: Guard, needs_processes: Callable[[], Awaitable[bool]]) -> Grade:
        assert self._tests
        tests = await asyncio.to_thread(unpack, self._tests)
        names = [name for name, entry in tests.items() if stat.S_ISREG(entry.mode)]
        await guard.before_tests(names, needs_processes)
        grade = await self._grade(sandbox, guard, tests)
        stopped = guard.stopped_processes and not grade.resolved and not grade.timed_out
        return _flagged(grade, ["processes_stopped"] * stopped)

    async def run_separately(self, spec: SandboxSpec, work: Sequence[artifacts.Collected], agents: Sandbox) -> Grade:
        """Test the agent's artifacts in a fresh sandbox. `agents` is the sandbox that they came from."""
        is_bundled = not self._tests or (self._tests == self.environment.build and spec.build)
        tests = None if is_bundled else await asyncio.to_thread(unpack, self._tests or "")

        async def run() -> Grade:
            async with Sandbox(spec) as sandbox:
                user = self.environment.users(spec)[1]
                await self.environment.prepare(sandbox)
                await artifacts.place(sandbox, work, user)
                guard = Guard(sandbox, user, user)
                await guard.before_separate_tests()
                grade = await self._grade(sandbox, guard, tests)
                if grade.resolved:
                    return grade
                await sandbox.provider.check()
                agents.killed_commands += sandbox.killed_commands  # which makes the caller grade again
                return _flagged(grade, sandbox.provider.limits_reached())

        try:
            return await retries.retry(run, tries=SANDBOX_TRIES)
        except Fault as fault:
            if fault.kind is Kind.GRADING_FAILED or fault.policy.halts:
                raise
            raise VerifierUnavailable(Kind.GRADING_FAILED, f"the verifier's sandbox failed: {fault}") from None

    async def _grade(self, sandbox: Sandbox, guard: Guard, tests: Tree | None) -> Grade:
        """`tests` is None if the image has them."""
        done, written = await self._run_tests(sandbox, tests)
        if done.status in KILLED_BY_SIGNAL and not (written or done.timed_out):  # the signal may be from outside
            done, written = await self._run_tests(sandbox, tests)
        if forged := len(written) == 2 and await _names_only_reward_txt(sandbox, tests):
            del written["reward.json"]  # it outranks reward.txt, and the agent's code may have written it
        flags, details = ("reward_planted",) * forged, {"exit_status": done.status}
        if done.timed_out:
            return Grade(False, timed_out=True, output=self.output, flags=flags, details=details)
        try:
            rewards = reward.rewards_of(written)
            score = reward.deciding(rewards)
        except ValueError as problem:
            await sandbox.check()
            await guard.after_tests()  # a writer may have been caught in the middle of the file
            cause = f"{problem}." + " The task's Dockerfile was not built." * self.environment.is_unbuilt(sandbox.spec)
            message = f"no reward: {cause} test.sh exited with status {done.status}: {tail(self.output)}"
            raise Fault(Kind.GRADING_FAILED, message) from None
        if score > 0:
            await guard.after_tests()
        return Grade(score == 1, score, output=self.output, flags=flags, details={**details, "rewards": rewards})

    async def _run_tests(self, sandbox: Sandbox, tests: Tree | None) -> tuple[ExecResult, reward.Files]:
        user = self.environment.users(sandbox.spec)[1]
        env = fill(self.environment.settings.verifier_env, "verifier")
        if tests is None:
            await as_root(sandbox, "chmod +x /tests/test.sh")
        else:
            await upload(sandbox, Kind.GRADING_FAILED, tests, "/tests", user, "test.sh")
        done = await sandbox.exec(f"(/tests/test.sh) >{TEST_OUTPUT} 2>&1", env=env, user=user, timeout=self._timeout)
        written = {} if done.timed_out else await reward.read_files(sandbox, LOGS)
        logged = await as_root(sandbox, f"[ -f {TEST_OUTPUT} ] && cat {TEST_OUTPUT}")
        self.output = hide_granted(done.output + logged.output)
        return done, written


async def _names_only_reward_txt(sandbox: Sandbox, tests: Tree | None) -> bool:
    if tests is None:
        return (await as_root(sandbox, "grep -rqF reward.txt /tests && ! grep -rqF reward.json /tests")).ok
    txt, json = (any(name in entry.data for entry in tests.values()) for name in (b"reward.txt", b"reward.json"))
    return txt and not json


def _flagged(grade: Grade, flags: Sequence[str]) -> Grade:
    return dataclasses.replace(grade, flags=(*grade.flags, *flags))
