"""Tries a run's parts one by one: its input, its providers, the first row's sandbox, and one tool call."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any

from uni_agent.batch.job import Job
from uni_agent.config import RolloutConfig
from uni_agent.errors import BadInput, Fault, Kind, Wrecked, as_fault
from uni_agent.gateway.settings import describe_logprobs
from uni_agent.model import Endpoint
from uni_agent.model.check import check_endpoint
from uni_agent.sandbox import FileError, Sandbox, SandboxSpec, load_provider
from uni_agent.sandbox.shell import Shell
from uni_agent.service.gateways.endpoints import GatewayEndpoints
from uni_agent.service.item import SessionSource
from uni_agent.service.service import Service

SANDBOX_LIFETIME = 1800


class Doctor:
    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        job.options = job.options.model_copy(update={"workers": 0, "log_dir": ""})  # all here, and with no files
        self._job = job
        self._say = say
        self._status = 0

    async def run(self) -> int:
        """The exit status: 2 for what the run would refuse, 1 for what would fail its rollouts."""
        service = self._job.service(os.urandom(8).hex())
        with self._job.plan(service) as plan:
            self._say(f"ok      input: {len(plan.rows) * self._job.options.n} rollouts planned")
        ready = {name: await self._step(f"provider {name}", _preflight(spec)) for name, spec in plan.sandboxes.items()}
        asked, by_gateway = [], []
        for task, row in plan.first.items():
            if ready[row.sandbox.provider]:
                await self._step(f"sandbox of {row.instance_id}", _try_sandbox(row))
            if not row.make_agent().needs_model:
                self._say(f"skipped endpoint of {task}: its agent needs none")
            elif (row.endpoint, row.agent) not in asked:
                asked.append((row.endpoint, row.agent))
                if row.endpoint:
                    await self._step(f"endpoint {row.endpoint}", _try_endpoint(row, row.endpoint))
                else:
                    by_gateway.append(row)
        if by_gateway:
            await self._check_engine(service, by_gateway)
        self._say("Not ready: fix what failed." if self._status else "Ready.")
        return self._status

    async def _check_engine(self, service: Service, rows: list[RolloutConfig]) -> None:
        async with contextlib.AsyncExitStack() as stack:

            async def start() -> str:
                await stack.enter_async_context(service.running(1))
                return "it loads the checkpoint's template, and reaches an engine"

            if await self._step("gateway", start()) and (sessions := service.sessions):
                for row in rows:
                    await self._step(f"engine for {row.task_name}", _try_session(row, sessions))
                if isinstance(service.mode.endpoints, GatewayEndpoints):
                    await self._step("logprobs", describe_logprobs(service.mode.endpoints.settings()))

    async def _step(self, name: str, work: Coroutine[Any, Any, str]) -> bool:
        began = time.monotonic()
        try:
            self._say(f"ok      {name}: {await work} ({time.monotonic() - began:.1f} s)")
        except BadInput as problem:
            self._say(f"FAILED  {name}: {problem}")
            self._status = 2
        except (Fault, Wrecked, FileError, OSError) as error:
            fault = as_fault(error)
            self._say(f"FAILED  {name}: {fault.message.rstrip('.')}. {fault.policy.fix}".rstrip())
            self._status = max(self._status, 1)
        else:
            return True
        return False


async def _preflight(spec: SandboxSpec) -> str:
    await load_provider(spec.provider).preflight(spec)
    return "can be used"


async def _try_sandbox(row: RolloutConfig) -> str:
    spec = row.sandbox
    async with Sandbox(dataclasses.replace(spec, lifetime=min(spec.lifetime, SANDBOX_LIFETIME))) as sandbox:
        await row.make_task().prepare(sandbox)
        await row.make_agent().prepare(sandbox)
        done = await Shell(sandbox).run("echo ok", timeout=120, limit=1000)
        if not done.output.endswith(b"ok\n"):
            raise Fault(Kind.SETUP_FAILED, f"`echo ok` gave status {done.status} and {done.output!r}")
        limits = sandbox.provider.describe_limits()
    works = f"{f'image {spec.image}' if spec.image else 'it'} starts, task and agent are set up, and a shell answers"
    return f"{works}. {limits}" if limits else works


async def _try_session(row: RolloutConfig, sessions: SessionSource) -> str:
    session = await sessions.open(row, {})
    try:
        return await _try_endpoint(row, session.endpoint)
    finally:
        await session.drop()


async def _try_endpoint(row: RolloutConfig, endpoint: Endpoint) -> str:
    return await check_endpoint(endpoint, row.agent.model, row.make_agent().wire())
