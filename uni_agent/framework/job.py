"""`uni-agent run-verl`: the batch layer of `run`, on the path that training takes. verl loads only after the checks."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from uni_agent.batch.job import Job, Submit
from uni_agent.batch.plan import Plan
from uni_agent.errors import BadInput, Fault
from uni_agent.executors.ray.connect import connect
from uni_agent.framework import resources
from uni_agent.framework.options import GPU_ENGINES, VerlOptions, check_installed
from uni_agent.framework.settings import read_settings
from uni_agent.framework.verl_config import RUNNER, build_config, context_length
from uni_agent.gateway import Settings
from uni_agent.gateway.settings import load_format
from uni_agent.model import Endpoint, ModelConfig
from uni_agent.service.gateways.endpoints import GatewayEndpoints, short_name
from uni_agent.service.item import Item, Result, SessionSource, Work
from uni_agent.service.scheduling.engines import Servers
from uni_agent.service.service import Service

if TYPE_CHECKING:
    from uni_agent.framework.task_runner import TaskRunner
    from uni_agent.framework.transfer import Group

T = TypeVar("T")
log = logging.getLogger("uni_agent.framework")
LOG_INTERVAL = 30


class VerlJob(Job):
    options: VerlOptions

    def __init__(self, options: VerlOptions) -> None:
        check_installed(options)
        self._verl = _OwnVerl(options)
        super().__init__(options, self._verl)

    @contextlib.asynccontextmanager
    async def running(self, service: Service, plan: Plan, rollouts: int) -> AsyncIterator[Submit]:
        async with connect(actor_logs=True):
            self._verl.check([config.agent.model for config in plan.first.values()])
            async with super().running(service, plan, rollouts):
                from uni_agent.framework.task_runner import TaskRunner
                from uni_agent.framework.transfer import Writer

                settings = read_settings(self._verl.config)
                writer = await asyncio.to_thread(Writer, settings, self._verl.config, self._verl.client, None, None)
                runner = TaskRunner(service, writer, settings.agent_runners[RUNNER])
                async with contextlib.aclosing(_Groups(runner, self.options.n)) as groups:
                    yield groups.submit


class _OwnVerl(GatewayEndpoints):
    """Starts verl's LLM servers and TransferQueue, and then the gateways that a trainer would have."""

    _options: VerlOptions

    def __init__(self, options: VerlOptions) -> None:
        super().__init__(options, options.model_path, options.served_model_name or short_name(options.model_path))

    def check(self, models: list[ModelConfig]) -> None:
        """Refuse a cluster that has no room, before anything is started on it."""
        options, free = self._options, resources.free_resources()
        resources.check_queue(options)
        resources.check_room(options, free)
        chat = load_format(Settings(options.model_path, options.tool_parser, chat_template=options.chat_template))
        context = context_length(options, models, chat.max_model_len)
        self._build_config = functools.partial(
            build_config, options, models[0], context, resources.storage_units(options, free)
        )

    @contextlib.asynccontextmanager
    async def open(self, concurrency: int) -> AsyncIterator[SessionSource]:
        options = self._options
        self.config = await _in_background("Loading verl", lambda: _load_verl(self._build_config()))
        manager = await _in_background(f"Starting the engine, {options.engine}", lambda: _start_engine(self.config))
        self.client = manager.get_client()
        async with _transfer_queue(self.config, options.join_transfer_queue), contextlib.AsyncExitStack() as stack:
            from uni_agent.framework.gateways import TrainerEndpoints

            log.info("Starting the gateways")
            gateways = self._gateways = TrainerEndpoints(
                self.config, self.client, read_settings(self.config).service_options()
            )
            try:
                sessions = await stack.enter_async_context(gateways.open(concurrency))
            except Fault as fault:
                raise BadInput(f"the gateways did not start: {fault}") from None
            yield sessions

    async def servers(self, endpoint: Endpoint | None) -> Servers:
        return await self._gateways.servers(endpoint)


class _Groups:
    """The batch layer gives one rollout at a time. To TransferQueue, a row's rollouts are one prompt's."""

    def __init__(self, runner: TaskRunner, n: int) -> None:
        self._runner = runner
        self._n = n
        self._open: dict[str, tuple[Group, asyncio.Task[None]]] = {}
        self._ended = Counter[str]()

    async def submit(self, item: Item) -> Result:
        from uni_agent.framework.task_runner import run_task

        group, begun = self._open.get(item.uid) or self._begin(item)
        await asyncio.shield(begun)
        result = await run_task(self._runner, group, item)
        self._ended[item.uid] += 1
        if self._ended[item.uid] == self._n:
            await group.end()
            del self._open[item.uid], self._ended[item.uid]
        return dataclasses.replace(result, work=Work())

    def _begin(self, item: Item) -> tuple[Group, asyncio.Task[None]]:
        from uni_agent.framework.batches import group_of

        config = item.config
        fields = {"uid": str(uuid.uuid4()), "raw_prompt": config.raw_prompt, "data_source": config.data_source}
        group = group_of(fields | {"extra_info": {"instance_id": config.instance_id}}, validate=True)
        self._open[item.uid] = group, asyncio.create_task(group.begin())
        return self._open[item.uid]

    async def aclose(self) -> None:
        """End the rows that this launch ran only a part of."""
        await asyncio.gather(*(begun for _, begun in self._open.values()))
        await asyncio.gather(*(group.end() for group, _ in self._open.values()))


def _load_verl(config: Any) -> Any:
    import uni_agent.framework.entry  # noqa: F401 - it takes seconds, in which the event loop must stay free

    return config


def _start_engine(config: Any) -> Any:
    from verl.workers.rollout.llm_server import LLMServerManager

    from uni_agent.framework import replica

    if (name := config.actor_rollout_ref.rollout.name) not in GPU_ENGINES:
        replica.register(name)
    return LLMServerManager.create(config=config)


@contextlib.asynccontextmanager
async def _transfer_queue(config: Any, join: bool) -> AsyncIterator[None]:
    """After the engine, whose CPUs must lie beside its GPUs, while these may lie anywhere."""
    import transfer_queue

    await _in_background("Starting TransferQueue", lambda: transfer_queue.init(config.transfer_queue))
    try:
        yield
    finally:
        if not join:  # closing would end it for its owner too
            await asyncio.to_thread(transfer_queue.close)


async def _in_background(doing: str, work: Callable[[], T]) -> T:
    """Do blocking work, and say so now and then. Its thread is a daemon, so that Ctrl-C need not wait for it."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        outcome.set_running_or_notify_cancel()
        try:
            outcome.set_result(work())
        except Exception as error:  # noqa: BLE001 - verl and its engines raise what they like; nothing has run yet
            cause = getattr(error, "cause", None) or error
            outcome.set_exception(BadInput(f"{doing} failed: {type(cause).__name__}: {str(cause)[-3000:]}"))

    log.info(doing)
    threading.Thread(target=run, daemon=True).start()
    waited, started = asyncio.wrap_future(outcome), time.monotonic()
    try:
        while not (await asyncio.wait([waited], timeout=LOG_INTERVAL))[0]:
            log.info("%s: %.0f s so far", doing, time.monotonic() - started)
        return waited.result()
    finally:
        waited.cancel()
