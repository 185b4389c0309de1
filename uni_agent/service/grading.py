"""Running a task's tests so that a failing grade counts only if nothing outside the sandbox caused it.

The provider can tell whether the host ran out of memory or disk. Nobody can tell who sent a signal, but a signal that
the agent's code sends comes again when the tests run again, and one from outside does not.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import Sandbox
from uni_agent.tasks import Grade

RUNS = 3  # of tests that are killed each time, before that counts as their verdict
# What bash, dash and make print for a command that SIGKILL, SIGTERM or SIGHUP ended. It follows whatever the command
# printed last, which need not be a whole line. Bash may add the command itself, after padding.
SIGNAL_REPORT = re.compile(rb"(?:Killed|Terminated|Hangup)(?:$| {8})", re.MULTILINE)

T = TypeVar("T")
Log = Callable[[str, str], None]


@dataclasses.dataclass(frozen=True)
class TestRun:
    grade: Grade
    was_killed: bool = False  # it failed after a signal that no limit of its own explains, or bash did not start


async def run_tests(
    sandbox: Sandbox, grade: Callable[[], Awaitable[Grade]], log: Log, *, sandbox_is_fresh: bool
) -> TestRun:
    """Grade once. Raises a Fault if the sandbox died, or if the host disturbed tests that failed."""
    killed_before, lost_bash = sandbox.killed_commands, False
    try:
        result = await _prefer_host_fault(sandbox, grade)
        if result.resolved:
            return TestRun(result)
        await sandbox.provider.check()
    except Wrecked as wreck:
        log("wrecked", wreck.message)
        result, lost_bash = Grade(resolved=False, flags=(wreck.flag,)), wreck.flag == "sandbox_wrecked"
    limits = sandbox.provider.limits_reached()
    signalled = sandbox.killed_commands > killed_before or bool(SIGNAL_REPORT.search(result.output))
    explained = limits and sandbox_is_fresh  # in the agent's own sandbox, a limit may have been reached long before
    was_killed = (signalled or lost_bash) and not result.timed_out and not explained
    return TestRun(with_flags(result, *limits), was_killed)


async def _prefer_host_fault(sandbox: Sandbox, step: Callable[[], Awaitable[T]]) -> T:
    """A task reports a failed script as a permanent fault. If the host was the cause, raise that fault instead."""
    try:
        return await step()
    except Fault as fault:
        if not fault.policy.retry and not fault.policy.halts:
            await sandbox.provider.check()
        raise


async def prepare(sandbox: Sandbox, steps: Callable[[], Awaitable[None]]) -> None:
    """Set a sandbox up. No agent has run in it yet, so a script that was killed is worth another attempt."""
    try:
        await _prefer_host_fault(sandbox, steps)
    except Fault as fault:
        if fault.kind is Kind.SETUP_FAILED and sandbox.killed_commands and not sandbox.provider.limits_reached():
            raise Fault(Kind.SANDBOX_START, f"a signal ended the set-up: {fault}") from None
        raise


async def take_patch(sandbox: Sandbox, take: Callable[[], Awaitable[bytes | None]]) -> bytes | None:
    """Take the agent's patch. If that fails in a sandbox that the agent has filled up, the agent is to blame."""
    try:
        return await _prefer_host_fault(sandbox, take)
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
