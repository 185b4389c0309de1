"""The task family `harbor`. The tests run once the agent has stopped, and write the reward."""

from __future__ import annotations

import asyncio
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.tasks import reference
from uni_agent.tasks.base import Grade, Task, TaskOptions
from uni_agent.tasks.harbor import artifacts
from uni_agent.tasks.harbor.archive import unpack
from uni_agent.tasks.harbor.environment import Environment
from uni_agent.tasks.harbor.guard import Guard
from uni_agent.tasks.harbor.metadata import HarborMetadata, Settings, fill, tail
from uni_agent.tasks.harbor.staging import must, upload
from uni_agent.tasks.harbor.verifier import Verifier, VerifierUnavailable


@dataclasses.dataclass(frozen=True)
class OracleResult:
    has_reward: bool = False
    resolved: bool = False
    left_processes: bool = False


class HarborTask(Task[HarborMetadata]):
    Config = HarborMetadata
    answer_fields = frozenset({"tests", "solution", "settings", "build"})

    def __init__(self, metadata: HarborMetadata, options: TaskOptions) -> None:
        super().__init__(metadata, options)
        self._settings, self._separate = metadata.settings, metadata.settings.separate_verifier
        self._environment, for_tests = _environments(metadata)
        self._verifier = Verifier(for_tests, metadata.tests, options.eval_timeout)
        self._guard: Guard | None = None
        self._artifacts: list[artifacts.Collected] | None = None
        self._details: dict[str, Any] = {}
        self._is_oracle = False

    def has_solution(self) -> bool:
        return self.metadata.solution is not None

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        return self._environment.sandbox_spec(spec)

    def grading_sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        if not (separate := self._separate):
            return spec
        spec = dataclasses.replace(spec, options=spec.options.model_copy(update=separate.resources))
        if separate.image:
            spec = dataclasses.replace(spec, image=separate.image, build=None)
        return self._verifier.environment.sandbox_spec(spec)

    async def prepare(self, sandbox: Sandbox) -> None:
        await self._environment.prepare(sandbox)
        if self._separate:
            await must(sandbox, Kind.SETUP_FAILED, "find tar, which copies the artifacts", "type tar")
        agent, verifier, _ = self._environment.users(sandbox.spec)
        self._guard = Guard(sandbox, agent, verifier)
        await self._guard.before_agent()
        sandbox.user = agent

    async def solve(self, sandbox: Sandbox, timeout: float | None = None) -> None:
        """As in Harbor, the tests judge the solution whatever its exit status."""
        assert self.metadata.solution
        env = {"DEBIAN_FRONTEND": "noninteractive", **fill(self._settings.solution_env, "solution")}
        self._is_oracle, solution = True, await asyncio.to_thread(unpack, self.metadata.solution)
        await upload(sandbox, Kind.SETUP_FAILED, solution, "/solution", sandbox.user or "", "solve.sh")
        done = await sandbox.exec("/solution/solve.sh", env=env, timeout=timeout)
        self._details["solution"] = {"exit_status": done.status, "output": tail(done.output)}

    async def grade(self, sandbox: Sandbox, patch: bytes | None) -> Grade:
        try:
            grade = await self._verify(sandbox)
        except Fault as fault:
            if not _gave_no_reward(fault) or self._is_oracle:
                raise
            if not (await self._oracle(sandbox.spec)).has_reward:
                other = "the oracle" if self.has_solution() else "an untouched sandbox"
                raise Fault(fault.kind, f"the verifier fails for {other} too. For the agent: {fault}") from None
            problem = {"problem": str(fault)}
            grade = Grade(False, 0, output=self._verifier.output, flags=("verifier_broken",), details=problem)
        else:
            if self._is_unbuilt(sandbox.spec) and self.has_solution() and not grade.resolved:
                await self._require_oracle_to_pass(sandbox.spec)
        assert self._guard
        flags = ["dockerfile_not_built"] * self._is_unbuilt(sandbox.spec)
        flags += ["reward_planted"] * self._guard.found_reward
        return dataclasses.replace(
            grade, flags=tuple(dict.fromkeys([*flags, *grade.flags])), details={**self._details, **grade.details}
        )

    async def _verify(self, sandbox: Sandbox) -> Grade:
        assert self._guard
        if self._artifacts is None:  # tests that were killed run again, on the same artifacts
            await self._run_collect_hooks(sandbox)
            self._artifacts = await artifacts.collect(sandbox, self._separate.artifacts) if self._separate else []
        if not self._separate:
            return await self._verifier.run_shared(sandbox, self._guard, lambda: self._needs_processes(sandbox.spec))
        assert self.grading_sandbox
        await self._guard.stop_processes()
        return await self._verifier.run_separately(self.grading_sandbox, self._artifacts, sandbox)

    async def _run_collect_hooks(self, sandbox: Sandbox) -> None:
        """As in Harbor, a hook that fails decides nothing."""
        for hook in self._settings.collect:
            user = hook.user or self._environment.users(sandbox.spec)[2]
            done = await sandbox.exec(hook.command, user=user, timeout=hook.timeout_sec)
            self._details.setdefault("collect", []).append({"exit_status": done.status, "output": tail(done.output)})

    def _is_unbuilt(self, spec: SandboxSpec) -> bool:
        return self._environment.is_unbuilt(spec) or self._verifier.environment.is_unbuilt(spec)

    async def _needs_processes(self, spec: SandboxSpec) -> bool:
        """True, unless the oracle shows that the task can be solved with no process left running."""
        if self._is_oracle or not self.has_solution() or self._environment.startup(spec).entrypoint:
            return True
        try:
            oracle = await self._oracle(spec, lambda result: math.inf if result.resolved else reference.RECENT)
        except Fault:  # leaving a process behind must not earn an error
            return True
        return oracle.left_processes or not oracle.resolved

    async def _require_oracle_to_pass(self, spec: SandboxSpec) -> None:
        if self._is_oracle or not (await self._oracle(spec)).resolved:
            raise Fault(
                Kind.GRADING_FAILED,
                f"the {spec.provider} provider cannot build the task's Dockerfile, and without it the task's own "
                "solution fails. Use --set sandbox.provider=docker.",
            )

    async def _oracle(
        self, spec: SandboxSpec, max_age: Callable[[OracleResult], float] = lambda _: reference.RECENT
    ) -> OracleResult:
        async def run() -> OracleResult:
            task = HarborTask(self.metadata, self.options)
            task.grading_sandbox = self.grading_sandbox
            return await task._run_as_oracle(spec)

        return await reference.cached(self, spec, run, max_age)

    async def _run_as_oracle(self, spec: SandboxSpec) -> OracleResult:
        """Solve and test the task in a fresh sandbox. A task with no solution is tested untouched."""
        self._is_oracle = True
        async with Sandbox(spec) as sandbox:
            try:
                await self.prepare(sandbox)
                if self.has_solution():
                    await self.solve(sandbox, timeout=spec.lifetime)
                grade = await self._verify(sandbox)
            except (Fault, Wrecked) as error:
                if isinstance(error, Fault) and not _gave_no_reward(error):
                    raise
                return OracleResult()
        assert self._guard
        return OracleResult(not grade.timed_out, grade.resolved, self._guard.found_processes)


def _gave_no_reward(fault: Fault) -> bool:
    return fault.kind is Kind.GRADING_FAILED and not isinstance(fault, VerifierUnavailable)


def _environments(metadata: HarborMetadata) -> tuple[Environment, Environment]:
    """The environment of the agent, and that of the tests."""
    settings = metadata.settings
    if not (separate := settings.separate_verifier):
        shared = Environment(settings, metadata.build, metadata.files)
        return shared, shared
    agents = Environment(settings.model_copy(update={"verifier_user": ""}), metadata.build, metadata.files)
    own = Settings(
        workdir=separate.workdir,
        agent_user=settings.verifier_user,
        verifier_user=settings.verifier_user,
        env=separate.env,
        verifier_env=settings.verifier_env,
        dockerfile=separate.dockerfile,
    )
    if separate.image or separate.builds_tests:
        return agents, Environment(own, metadata.tests if separate.builds_tests else None, None)
    return agents, Environment(own, metadata.build, metadata.files)
