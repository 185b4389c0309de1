"""`uni-agent run-verl`: the batch layer of `run`, on the path that training takes. verl loads only after the checks."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import threading
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from uni_agent.batch.backend import Backend, Submitter
from uni_agent.batch.plan import Plan
from uni_agent.batch.progress import PLAIN_INTERVAL, say
from uni_agent.config import RunEndpoint
from uni_agent.errors import BadInput, Fault
from uni_agent.executors.ray.connect import connect
from uni_agent.framework import resources
from uni_agent.framework.options import GPU_ENGINES, VerlOptions, check_installed
from uni_agent.framework.verl_config import RUNNER, build_config, context_length
from uni_agent.gateway import Settings
from uni_agent.gateway.settings import load_template
from uni_agent.service.gateways.backend import short_name
from uni_agent.service.item import Item, Result

if TYPE_CHECKING:
    from uni_agent.framework.entry import AgentFrameworkRolloutAdapter
    from uni_agent.framework.transfer import Group

T = TypeVar("T")


class VerlBackend(Backend):
    options: VerlOptions

    def __init__(self, options: VerlOptions) -> None:
        check_installed(options)
        super().__init__(options)

    def endpoint(self) -> RunEndpoint:
        name = self.options.served_model_name or short_name(self.options.model_path)
        return RunEndpoint(model_name=name, by_session=True)

    def model_path(self) -> str:
        return self.options.model_path

    @contextlib.asynccontextmanager
    async def open(self, plan: Plan, concurrency: int, resumed: bool) -> AsyncIterator[Submitter]:
        options, models = self.options, [config.agent.model for config in plan.first.values()]
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(connect(actor_logs=True))
            free = resources.free_resources()
            resources.check_queue(options)
            resources.check_room(options, free)
            context = context_length(options, models, load_template(Settings(options.model_path))[1])
            executor = await stack.enter_async_context(self.executor(plan, concurrency, resumed))
            units = resources.storage_units(options, free)
            config = await _patiently(
                "Loading verl", lambda: _load_verl(build_config(options, models[0], context, units))
            )
            manager = await _patiently(f"Starting the engine, {options.engine}", lambda: _start_engine(config))
            await stack.enter_async_context(_transfer_queue(config, options.join_transfer_queue))
            from uni_agent.framework.entry import AgentFrameworkRolloutAdapter

            adapter = AgentFrameworkRolloutAdapter(config, manager.get_client())
            say("Starting the gateways")
            try:
                await stack.enter_async_context(adapter._running(executor))
            except Fault as fault:
                raise BadInput(f"the gateways did not start: {fault}") from None
            yield await stack.enter_async_context(contextlib.aclosing(_Groups(adapter, options.n)))


class _Groups:
    """The batch layer gives one rollout at a time. To TransferQueue, a row's rollouts are one prompt's."""

    def __init__(self, adapter: AgentFrameworkRolloutAdapter, n: int) -> None:
        self._adapter = adapter
        self._n = n
        self._open: dict[str, tuple[Group, asyncio.Task[None]]] = {}
        self._ended = Counter[str]()

    async def submit(self, item: Item) -> Result:
        group, begun = self._open.get(item.uid) or self._begin(item)
        await asyncio.shield(begun)
        result = await self._adapter._rollout(RUNNER, group, item, {})
        self._ended[item.uid] += 1
        if self._ended[item.uid] == self._n:
            await group.end()
            del self._open[item.uid], self._ended[item.uid]
        return dataclasses.replace(result, tokens=None)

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

    await _patiently("Starting TransferQueue", lambda: transfer_queue.init(config.transfer_queue))
    try:
        yield
    finally:
        if not join:  # closing would end it for its owner too
            await asyncio.to_thread(transfer_queue.close)


async def _patiently(doing: str, work: Callable[[], T]) -> T:
    """Do blocking work, and say so now and then. Its thread is a daemon, so that Ctrl-C need not wait for it."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        outcome.set_running_or_notify_cancel()
        try:
            outcome.set_result(work())
        except Exception as error:  # noqa: BLE001 - verl and its engines raise what they like; nothing has run yet
            cause = getattr(error, "cause", None) or error
            outcome.set_exception(BadInput(f"{doing} failed: {type(cause).__name__}: {str(cause)[-3000:]}"))

    say(doing)
    threading.Thread(target=run, daemon=True).start()
    waited, started = asyncio.wrap_future(outcome), time.monotonic()
    try:
        while not (await asyncio.wait([waited], timeout=2 * PLAIN_INTERVAL))[0]:
            say(f"{doing}: {time.monotonic() - started:.0f} s so far")
        return waited.result()
    finally:
        waited.cancel()
