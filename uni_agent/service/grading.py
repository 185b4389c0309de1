"""Running a task's tests so that a failing grade counts only if nothing outside the sandbox caused it.

The provider can tell whether the host ran out of memory or disk. Nobody can tell who sent a signal, but a signal that
the agent's code sends comes again when the tests run again, and one from outside does not.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from uni_agent.errors import Fault, Wrecked
from uni_agent.sandbox import Sandbox
from uni_agent.tasks import Grade

RUNS = 3  # of tests that are killed each time, before that counts as their verdict
# What bash and dash print for a command that SIGKILL or SIGTERM ended, while its script goes on.
SIGNAL_REPORT = re.compile(rb"^(?:Killed|Terminated)$|: line \d+: +\d+ Killed ", re.MULTILINE)

T = TypeVar("T")
Log = Callable[[str, str], None]


@dataclasses.dataclass(frozen=True)
class TestRun:
    grade: Grade
    was_killed: bool = False  # it failed after a signal that no limit of its own explains, or bash did not start


async def run_tests(sandbox: Sandbox, grade: Callable[[], Awaitable[Grade]], log: Log) -> TestRun:
    """Grade once. Raises a Fault if the sandbox died, or if the host disturbed tests that failed."""
    killed_before, lost_bash = sandbox.killed_commands, False
    try:
        result = await _blame_host_first(sandbox, grade)
        if result.resolved:
            return TestRun(result)
        await sandbox.provider.check()
    except Wrecked as wreck:
        log("wrecked", wreck.message)
        result, lost_bash = Grade(resolved=False, flags=(wreck.flag,)), wreck.flag == "sandbox_wrecked"
    limits = sandbox.provider.limits_reached()
    signalled = sandbox.killed_commands > killed_before or bool(SIGNAL_REPORT.search(result.output))
    was_killed = (signalled or lost_bash) and not result.timed_out and not limits
    return TestRun(with_flags(result, *limits), was_killed)


async def _blame_host_first(sandbox: Sandbox, step: Callable[[], Awaitable[T]]) -> T:
    """A task takes a script that fails for a lasting fault. If the sandbox knows a better reason, raise that."""
    try:
        return await step()
    except Fault as fault:
        if not fault.policy.retry and not fault.policy.halts:
            await sandbox.provider.check()
        raise


async def take_patch(sandbox: Sandbox, take: Callable[[], Awaitable[bytes | None]]) -> bytes | None:
    """Take the agent's patch. If that fails in a sandbox that the agent has filled up, the agent is to blame."""
    try:
        return await _blame_host_first(sandbox, take)
    except Fault as fault:
        if fault.policy.retry or fault.policy.halts or not (limits := sandbox.provider.limits_reached()):
            raise
        raise Wrecked(limits[0], f"the sandbox is at its own limit: {fault}") from None


async def repeat_if_killed(first: TestRun, again: Callable[[], Awaitable[TestRun | None]], log: Log) -> Grade:
    """Run killed tests again, until they end by themselves or `again` gives None. The agent gets no other attempt."""
    last, flags = first, []
    for _ in range(RUNS - 1):
        if not last.was_killed:
            break
        log("tests killed", "running them again, to see whether the cause was outside the sandbox")
        if not (run := await again()):
            break
        last, flags = run, ["grading_retried"]
    if last.was_killed:  # a wreck has a flag already
        flags = [] if "sandbox_wrecked" in last.grade.flags else ["tests_killed"]
    return with_flags(last.grade, *flags)


def with_flags(grade: Grade, *flags: str) -> Grade:
    return dataclasses.replace(grade, flags=(*grade.flags, *flags))
