"""The task family `harbor`. The tests run in the agent's sandbox once it has stopped, and write the reward."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import logging
import math
import stat
import time
from collections.abc import Callable
from typing import Any

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import ExecResult, Sandbox, SandboxSpec, load_provider
from uni_agent.sandbox.build_context import WithMode
from uni_agent.sandbox.quoting import quote
from uni_agent.schema import KeyProblem
from uni_agent.tasks import reference
from uni_agent.tasks.base import Grade, Task, TaskOptions
from uni_agent.tasks.harbor import reward
from uni_agent.tasks.harbor.archive import Tree, unpack
from uni_agent.tasks.harbor.guard import LOGS, Guard
from uni_agent.tasks.harbor.metadata import HarborMetadata, Healthcheck, Startup, fill, hide_granted
from uni_agent.tasks.harbor.staging import as_root, must, upload

LOG_FOLDERS = f"/logs/agent /logs/artifacts {LOGS}"
TEST_OUTPUT = f"{LOGS}/test-stdout.txt"
KILLED_BY_SIGNAL = (137, 143)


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
        self._settings = metadata.settings
        self._guard: Guard | None = None
        self._details: dict[str, Any] = {}
        self._output = b""  # of the tests
        self._is_oracle = False

    def has_solution(self) -> bool:
        return self.metadata.solution is not None

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        fill(self._settings.env, "environment")
        fill(self._settings.verifier_env, "verifier")
        if spec.provider == "local":
            self._check_local(spec)
        if self._unbuilt(spec):
            _warn_once(
                f"the {spec.provider} provider cannot build a Dockerfile. Tasks that have one run in its default image "
                "with only their WORKDIR, and are flagged dockerfile_not_built. To build: --set sandbox.provider=docker"
            )
        elif self.metadata.build:
            tree = unpack(self.metadata.build)
            if any(stat.S_ISLNK(entry.mode) for entry in tree.values()):
                raise KeyProblem("metadata.build", "holds a link. Run the preprocess command again.")
            files = {name: WithMode.of(entry.data, entry.mode) for name, entry in tree.items()}
            return dataclasses.replace(spec, image=None, build=files)
        return spec

    def _check_local(self, spec: SandboxSpec) -> None:
        if user := next(filter(None, self._users(spec)), None):
            raise KeyProblem(
                "sandbox.provider",
                f"the task runs as the user '{user}', and the local provider has only root. "
                "Use --set sandbox.provider=docker.",
            )

    def _unbuilt(self, spec: SandboxSpec) -> bool:
        return bool(self.metadata.build) and not load_provider(spec.provider).can_build

    def _start(self, spec: SandboxSpec) -> Startup:
        """The Dockerfile's settings that we must apply ourselves. A built image has its working folder already."""
        start = self._settings.dockerfile
        return Startup(workdir=start.workdir) if self._unbuilt(spec) else start.model_copy(update={"workdir": None})

    def _users(self, spec: SandboxSpec) -> list[str]:
        """The users of the agent, the tests and the image, with "" for root."""
        named = (self._settings.agent_user, self._settings.verifier_user, "")
        users = [user or self._start(spec).user for user in named]
        return ["" if user in ("root", "0") else user for user in users]

    async def prepare(self, sandbox: Sandbox) -> None:
        start, (agent, verifier, default) = self._start(sandbox.spec), self._users(sandbox.spec)
        sandbox.env = fill(self._settings.env, "environment")
        sandbox.workdir = await _make_folders(sandbox, self._settings.workdir or start.workdir, agent)
        for user in {agent, verifier} - {""}:
            await sandbox.exec("true", user=user, tidy=True)  # a user that the image lacks shows before the agent runs
        if self.metadata.files:
            await upload(sandbox, Kind.SETUP_FAILED, await _unpack(self.metadata.files), sandbox.workdir, agent)
        if start.entrypoint:  # with the command that Harbor gives its containers
            words = " ".join(map(quote, (*start.entrypoint, "sh", "-c", "sleep infinity")))
            await sandbox.exec(f"{words} >/dev/null 2>&1 &", cwd=self._settings.dockerfile.workdir, user=default)
        if self._settings.healthcheck:
            await _wait_until_healthy(sandbox, self._settings.healthcheck, default)
        self._guard = Guard(sandbox, agent, verifier)
        await self._guard.before_agent()
        sandbox.user = agent

    async def solve(self, sandbox: Sandbox, timeout: float | None = None) -> None:
        """As in Harbor, the tests judge the solution whatever its exit status."""
        assert self.metadata.solution
        env = {"DEBIAN_FRONTEND": "noninteractive", **fill(self._settings.solution_env, "solution")}
        self._is_oracle, solution = True, await _unpack(self.metadata.solution)
        await upload(sandbox, Kind.SETUP_FAILED, solution, "/solution", sandbox.user or "", "solve.sh")
        done = await sandbox.exec("/solution/solve.sh", env=env, timeout=timeout)
        self._details["solution"] = {"exit_status": done.status, "output": _tail(done.output)}

    async def grade(self, sandbox: Sandbox, patch: bytes | None) -> Grade:
        try:
            grade = await self._verify(sandbox)
        except Fault as fault:
            if fault.kind is not Kind.GRADING_FAILED or self._is_oracle:
                raise
            if not (await self._oracle(sandbox.spec)).has_reward:
                other = "the oracle" if self.has_solution() else "an untouched sandbox"
                raise Fault(fault.kind, f"the verifier fails for {other} too. For the agent: {fault}") from None
            flags, details = (*self._flags(sandbox.spec), "verifier_broken"), {**self._details, "problem": str(fault)}
            return Grade(False, 0, output=self._output, flags=flags, details=details)
        if self._unbuilt(sandbox.spec) and self.has_solution() and not grade.resolved:
            await self._require_oracle_to_pass(sandbox.spec)
        return grade

    async def _verify(self, sandbox: Sandbox) -> Grade:
        """Run the tests and read their reward. If there is none, raise a Fault of the kind `grading_failed`."""
        assert self._guard
        tests = await _unpack(self.metadata.tests)
        names = [name for name, entry in tests.items() if stat.S_ISREG(entry.mode)]
        await self._guard.before_tests(names, lambda: self._needs_processes(sandbox.spec))
        done, written = await self._run_tests(sandbox, tests)
        if done.status in KILLED_BY_SIGNAL and not (written or done.timed_out):  # the signal may be from outside
            done, written = await self._run_tests(sandbox, tests)
        if forged := _is_forged(written, tests):
            del written["reward.json"]
        flags, details = self._flags(sandbox.spec, forged), {**self._details, "exit_status": done.status}
        if done.timed_out:
            return Grade(False, timed_out=True, output=self._output, flags=flags, details=details)
        try:
            rewards = reward.rewards_of(written)
            score = reward.deciding(rewards)
        except ValueError as problem:
            await sandbox.check()
            await self._guard.after_tests()  # a writer may have been caught in the middle of the file
            cause = f"{problem}." + " The task's Dockerfile was not built." * self._unbuilt(sandbox.spec)
            message = f"no reward: {cause} test.sh exited with status {done.status}: {_tail(self._output)}"
            raise Fault(Kind.GRADING_FAILED, message) from None
        if score > 0:
            await self._guard.after_tests()
        flags += ("processes_stopped",) * (self._guard.stopped_processes and score != 1)
        return Grade(score == 1, score, output=self._output, flags=flags, details={**details, "rewards": rewards})

    async def _run_tests(self, sandbox: Sandbox, tests: Tree) -> tuple[ExecResult, reward.Files]:
        user, env = self._users(sandbox.spec)[1], fill(self._settings.verifier_env, "verifier")
        await upload(sandbox, Kind.GRADING_FAILED, tests, "/tests", user, "test.sh")
        command = f"(/tests/test.sh) >{TEST_OUTPUT} 2>&1"
        done = await sandbox.exec(command, env=env, user=user, timeout=self.options.eval_timeout)
        written = {} if done.timed_out else await reward.read_files(sandbox, LOGS)
        logged = await as_root(sandbox, f"[ -f {TEST_OUTPUT} ] && cat {TEST_OUTPUT}")
        self._output = hide_granted(done.output + logged.output)
        return done, written

    def _flags(self, spec: SandboxSpec, forged: bool = False) -> tuple[str, ...]:
        assert self._guard
        planted = self._guard.found_reward or forged
        return ("dockerfile_not_built",) * self._unbuilt(spec) + ("reward_planted",) * planted

    async def _needs_processes(self, spec: SandboxSpec) -> bool:
        """True, unless the oracle shows that the task can be solved with no process left running."""
        if self._is_oracle or not self.has_solution() or self._start(spec).entrypoint:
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
        return await reference.cached(
            self, spec, lambda: HarborTask(self.metadata, self.options)._run_as_oracle(spec), max_age
        )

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
                if isinstance(error, Fault) and error.kind is not Kind.GRADING_FAILED:
                    raise
                return OracleResult()
        assert self._guard
        return OracleResult(not grade.timed_out, grade.resolved, self._guard.found_processes)


def _tail(output: bytes) -> str:
    return hide_granted(output)[-2000:].decode(errors="replace").strip()


async def _unpack(packed: str) -> Tree:
    return await asyncio.to_thread(unpack, packed)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("uni_agent").warning(message)


async def _make_folders(sandbox: Sandbox, workdir: str | None, owner: str) -> str:
    """Make the log folders and the working folder, and return the latter."""
    script = f"mkdir -p {LOG_FOLDERS}; chmod 777 {LOG_FOLDERS}\n"
    if workdir:
        give = f'chown -- {quote(owner)} "$p";' if owner else ""
        script += f'p={quote(workdir)}; [ -d "$p" ] || {{ mkdir -p "$p"; {give} }}; cd "$p"\n'
    return (await must(sandbox, Kind.SETUP_FAILED, "make the task's folders", script + "pwd")).splitlines()[-1]


async def _wait_until_healthy(sandbox: Sandbox, check: Healthcheck, user: str) -> None:
    grace_ends, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        in_grace = time.monotonic() < grace_ends
        done = await sandbox.exec(check.command, user=user, timeout=check.timeout_sec)
        if done.ok:
            return
        failures += not in_grace
        if failures >= check.retries:
            raise Fault(Kind.SETUP_FAILED, f"the task's healthcheck failed {failures} times: {_tail(done.output)}")
        await asyncio.sleep(check.start_interval_sec if in_grace else check.interval_sec)


def _is_forged(written: reward.Files, tests: Tree) -> bool:
    """reward.json outranks reward.txt, so the agent's code could write it while the tests run that code."""
    named = {name for name in written if any(name.encode() in entry.data for entry in tests.values())}
    return len(written) == 2 and named == {"reward.txt"}
