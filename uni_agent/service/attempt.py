"""One attempt: sandbox, prepare, agent, grade. It ends in a verdict or a fault, and raises neither."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import AsyncIterator, Sequence

import orjson

from uni_agent import retries
from uni_agent.errors import Fault, Kind, Wrecked, as_fault
from uni_agent.model import Endpoint, ModelPool
from uni_agent.results import failures, layout
from uni_agent.results.record import EPISODE_FLAGS, FORMAT_VERSION, Outcome, Record, Stop
from uni_agent.results.recorder import Recorder
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.service import grading
from uni_agent.service.episode import run_episode
from uni_agent.service.item import Attempt, Result, Work
from uni_agent.service.supervision import AttemptSupervisor
from uni_agent.tasks import Grade
from uni_agent.usage import Usage

SANDBOX_FLAGS = ("process_killed", "out_of_memory", "too_many_processes", "out_of_disk")  # of the agent's sandbox
LIFETIME_MARGIN = 60  # seconds by which a provider's timer may be ahead of ours


async def run_attempt(attempt: Attempt, pool: ModelPool, supervisor: AttemptSupervisor) -> Result:
    item, recorder, started = attempt.item, None, time.monotonic()
    record, work, fault = _first_record(attempt), Work(), None
    try:
        await pool.wait(item.config.endpoint)
        if item.folder and not item.saved:
            layout.set_aside(item.folder)
        recorder = Recorder(item.folder, record, item.config.agent.name, item.config.agent.model.model_name)
        recorder.keep_secret(item.config.agent.model.api_key)
        recorder.on_step = supervisor.stepped
        await _Stages(attempt, pool, supervisor, recorder, work).run()
    except asyncio.CancelledError:
        if recorder:
            with contextlib.suppress(OSError):
                recorder.log("stopped", "the run was stopped")
            recorder.close()
        raise
    except Exception as error:  # noqa: BLE001 - the one place where an unknown exception gets its kind
        fault = as_fault(error)
        fault = Fault(fault.kind, recorder.redact(fault.message) if recorder else fault.message)
        record.set_error(fault)
        if recorder:
            with contextlib.suppress(OSError):
                recorder.log(
                    f"error {fault.kind}", traceback.format_exc() if fault.kind is Kind.UNKNOWN else str(fault)
                )
    record.seconds["total"] = round(record.seconds.get("total", 0) + time.monotonic() - started, 3)
    record.finished_at = time.time()
    if recorder:
        with contextlib.suppress(OSError):  # the journal has the record too
            recorder.log("outcome", f"{record.outcome}, reward {record.reward}, flags {record.flags}")
            if not fault or not fault.policy.halts:  # else the rollout stays pending, with any work that it saved
                _save_record(recorder)
        recorder.close()
    return Result(record, fault, work) if item.keep_work else Result(record, fault)


def _save_record(recorder: Recorder, more_flags: Sequence[str] = ()) -> None:
    record = dataclasses.replace(recorder.record, flags=[*recorder.record.flags, *more_flags])
    recorder.save(layout.RECORD, orjson.dumps({"format_version": FORMAT_VERSION, **record.to_json()}))


def _first_record(attempt: Attempt) -> Record:
    """A new record. If only the grading is left, it keeps what the agent's attempt had counted."""
    record = attempt.item.new_record(attempt.number)
    record.usage = attempt.usage
    if not attempt.item.saved:
        record.seconds = {"held": attempt.held_seconds, "total": attempt.held_seconds}
        return record
    before = attempt.item.saved.record
    seconds = {**before.seconds, "grading": 0}
    seconds["total"] = before.seconds.get("total", sum(before.seconds.values())) - before.seconds.get("grading", 0)
    kept = ("stop_reason", "agent_version", "steps", "prompt_tokens", "completion_tokens")
    record.flags = before.flags[:1] if before.stop_reason == Stop.WRECKED else []
    record.flags += sorted(EPISODE_FLAGS.intersection(before.flags))  # the others come from grading
    record.signs = [sign for sign in before.signs or () if sign == "loop"]
    return dataclasses.replace(record, seconds=seconds, **{name: getattr(before, name) for name in kept})


class _Stages:
    """The stages of an attempt, in order. They fill in its record and `work`."""

    def __init__(
        self, attempt: Attempt, pool: ModelPool, supervisor: AttemptSupervisor, recorder: Recorder, work: Work
    ) -> None:
        self.attempt = attempt
        self.config = attempt.item.config
        self.pool = pool
        self.supervisor = supervisor
        self.recorder = recorder
        self.record = recorder.record
        self.work = work
        self.task = self.config.make_task()
        self.agent = self.config.make_agent()

    async def run(self) -> None:
        self.recorder.log("attempt", f"{self.record.attempts} of {self.config.instance_id}")
        if saved := self.attempt.item.saved:
            self.task.answer = saved.answer
            self.supervisor.enter("grading")
            flags = [flag for flag in saved.record.flags if flag in SANDBOX_FLAGS and not saved.record.has_verdict]
            return self._conclude(await self._grade_in_fresh_sandbox(saved.patch), flags)
        self.supervisor.enter("setup")
        grade: Grade | None = None
        async with self._sandbox(self.attempt.sandbox, "sandbox_start") as sandbox:
            with self.recorder.timed("setup"):
                await grading.prepare(sandbox, lambda: self._prepare(sandbox))
            await self._work(sandbox)
            killed = ["process_killed"] * (sandbox.killed_commands > 0 and self.record.stop_reason != Stop.WRECKED)
            try:
                patch = await self._take_patch(sandbox)
                if self.task.graded_by_patch:  # if the run stops from here on, a resume only grades the patch
                    _save_record(self.recorder, sandbox.provider.limits_reached() or killed)
                else:
                    grade = await self._grade_in_place(sandbox, patch)
            except Wrecked as wreck:
                grade = self._record_wreck(wreck)
            except Fault as fault:
                if self.record.stop_reason != Stop.WRECKED or fault.policy.halts:
                    raise
                grade = Grade(resolved=False)  # the agent has broken the sandbox
            flags = sandbox.provider.limits_reached() or killed
        return self._conclude(grade or await self._grade_in_fresh_sandbox(patch), flags)

    @contextlib.asynccontextmanager
    async def _sandbox(self, spec: SandboxSpec, phase: str) -> AsyncIterator[Sandbox]:
        self.recorder.log("sandbox", f"starting {spec.provider}, image {spec.image}")
        started = time.monotonic()
        self._sandbox_expires = started + spec.lifetime
        async with Sandbox(spec) as sandbox:
            self.recorder.add_time(phase, time.monotonic() - started)
            yield sandbox

    async def _prepare(self, sandbox: Sandbox) -> None:
        await self.task.prepare(sandbox)
        await self.agent.prepare(sandbox)

    async def _work(self, sandbox: Sandbox) -> None:
        """Run the agent against its endpoint. After a fault, what it had done so far is still saved."""
        sessions, session = self.attempt.sessions if self.agent.needs_model else None, None
        with self.recorder.timed("held"):
            placement = await self.supervisor.admission(direct=self.agent.is_direct(self.config.sandbox))
        options = {**self.attempt.item.session_limits, **placement}
        try:
            session = self.supervisor.session = await sessions.open(self.config, options) if sessions else None
            await self._run_agent(sandbox, session.endpoint if session else self.config.endpoint)
            self.supervisor.enter("grading")
            if session:
                self.work.trajectories, session = await session.finish(self.recorder), None
        except Fault:
            with contextlib.suppress(Fault, Wrecked):
                await self._take_patch(sandbox)
            raise
        finally:
            if session:
                await session.drop()

    async def _run_agent(self, sandbox: Sandbox, endpoint: Endpoint | None) -> None:
        record, work = self.record, self.work
        try:
            episode = await run_episode(
                *(self.config, self.agent, self.task.solve, sandbox),
                endpoint=endpoint,
                pool=self.pool,
                supervisor=self.supervisor,
                recorder=self.recorder,
            )
        finally:
            if not self.supervisor.usage.prompt_tokens and record.prompt_tokens:  # its calls did not pass through us
                self.supervisor.replied(Usage(record.prompt_tokens, 0, record.completion_tokens))
            record.usage += self.supervisor.usage
        if episode.wreck:
            self._record_wreck(episode.wreck)
        record.stop_reason = episode.stop.value
        work.messages, work.tools, work.answer = episode.messages, episode.tools, episode.answer
        self.task.answer = episode.answer
        self.recorder.log("agent stopped", record.stop_reason)

    async def _take_patch(self, sandbox: Sandbox) -> bytes | None:
        with self.recorder.timed("grading"):
            patch = self.work.patch = await grading.take_patch(sandbox, lambda: self.task.take_patch(sandbox))
        if patch is not None:
            self.recorder.save(layout.PATCH, patch)
            await sandbox.provider.check()  # a full disk may have kept the agent's edits from landing
        return patch

    async def _run_tests(self, sandbox: Sandbox, patch: bytes | None) -> grading.TestRun:
        with self.recorder.timed("grading"):
            grade = functools.partial(self.task.grade, sandbox, patch)
            is_fresh = self.task.graded_by_patch
            return await grading.run_tests(sandbox, grade, self.recorder.log, sandbox_is_fresh=is_fresh)

    async def _grade_in_place(self, sandbox: Sandbox, patch: bytes | None) -> Grade:
        async def again() -> grading.TestRun | None:
            try:
                return await self._run_tests(sandbox, patch)
            except Fault as fault:
                # Killing the tests must not earn an attempt or an error, as by making them outlive the sandbox.
                from_outside = fault.policy.retry and time.monotonic() < self._sandbox_expires - LIFETIME_MARGIN
                if from_outside or fault.policy.halts:
                    raise
                return None

        return await grading.repeat_if_killed(await self._run_tests(sandbox, patch), again, self.recorder.log)

    async def _grade_in_fresh_sandbox(self, patch: bytes | None) -> Grade:
        run = functools.partial(self._run_tests_in_fresh_sandbox, patch)
        return await grading.repeat_if_killed(await run(), run, self.recorder.log)

    async def _run_tests_in_fresh_sandbox(self, patch: bytes | None) -> grading.TestRun:
        """If the grading sandbox fails, only the grading is repeated. The agent does not get another attempt."""
        tries = 0
        while True:
            sandbox = None
            try:
                async with self._sandbox(self.config.grading_sandbox, "grading") as sandbox:
                    return await self._run_tests(sandbox, patch)
            except Fault as fault:
                if fault.policy.halts:
                    raise
                tries += 1
                # A script of the task's was killed, or the image in which the agent has just worked did not start.
                disturbed = sandbox.killed_commands if sandbox else fault.kind is Kind.SETUP_FAILED
                if not (fault.policy.retry or disturbed) or tries >= self.attempt.grading_tries:
                    raise Fault(Kind.GRADING_FAILED, f"grading failed: {fault}") from None
                self.recorder.log(f"error {fault.kind}", f"{fault}; grading again")
                self._flag("grading_retried")
                await asyncio.sleep(retries.backoff(tries))

    def _record_wreck(self, wreck: Wrecked) -> Grade:
        self.recorder.log("wrecked", wreck.message)
        self._flag(wreck.flag)
        return Grade(resolved=False)

    def _flag(self, *flags: str) -> None:
        self.record.flags = list(dict.fromkeys([*self.record.flags, *flags]))

    def _conclude(self, grade: Grade, flags_if_failing: Sequence[str]) -> None:
        self.recorder.save(layout.TEST_OUTPUT, grade.output)
        if details := {**grade.details, **({"timed_out": True} if grade.timed_out else {})}:
            self.recorder.save(layout.GRADE, orjson.dumps(details))
        self._flag(*grade.flags, *(() if grade.resolved else flags_if_failing))
        self.record.signs = [*(self.record.signs or ()), *failures.signs_in_grade(grade.details)]
        out_of_time = grade.timed_out or self.record.stop_reason == Stop.RUN_TIMEOUT
        unresolved = Outcome.TIMEOUT if out_of_time else Outcome.WRONG_ANSWER
        self.record.outcome = Outcome.RESOLVED if grade.resolved else unresolved
        self.record.reward = float(grade.resolved if grade.reward is None else grade.reward)
