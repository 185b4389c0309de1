"""The object that owns a running system. Commands, trainers and users' programs all get their rollouts from it."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from uni_agent.config import Resolver, TaskConfigFile
from uni_agent.config.rows import TASK, dig
from uni_agent.config.values import checked_row, with_sampling
from uni_agent.errors import BadInput
from uni_agent.executors import open_executor
from uni_agent.executors.base import ExecutorSettings
from uni_agent.results import layout
from uni_agent.sandbox import SandboxSpec
from uni_agent.service.activity import Activity
from uni_agent.service.dispatcher import Dispatcher
from uni_agent.service.events import Event
from uni_agent.service.item import Item, Result, SessionSource
from uni_agent.service.mode import Mode, endpoints_for
from uni_agent.service.options import ServiceOptions, parse_options
from uni_agent.service.rollout import Rollout
from uni_agent.service.streaming import as_finished

if TYPE_CHECKING:
    from uni_agent.service.metrics import Metrics

log = logging.getLogger("uni_agent")
Row = Mapping[str, Any]


def check_on_event(on_event: object) -> None:
    if on_event is not None and (not callable(on_event) or inspect.iscoroutinefunction(on_event)):
        raise BadInput("on_event must be a plain function, as it is never awaited. It may start a task of its own.")


class Service:
    """Runs rollouts for as long as its `async with` block lasts, and keeps nothing of those that have finished.

    `task_config` is a path, or the YAML's value as a list or dict. The keywords are those of `uni_agent.run` that do
    not select rows. `on_event` is called on the event loop with each event. See docs/service.md.
    """

    def __init__(
        self,
        task_config: str | os.PathLike[str] | list[Any] | dict[str, Any] | TaskConfigFile,
        mode: Mode | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **keywords: Any,
    ) -> None:
        check_on_event(on_event)
        if mode is None:
            options = parse_options(ServiceOptions, keywords)
            mode = Mode(options, endpoints_for(options))
        self.mode = mode
        self.options = mode.options
        self._label = layout.run_label(self.options.log_folder, layout.check_run_id(self.options.run_id), mode.salt)
        self.activity = Activity()
        self._metrics: Metrics | None = None
        self._on_event = on_event
        self.resolver = self.resolver_for(TaskConfigFile.from_any(task_config, self.options.set))
        self.sessions: SessionSource | None = None  # while it runs through gateways
        self._running: Dispatcher | None = None
        self._stack = contextlib.AsyncExitStack()

    def resolver_for(self, config: TaskConfigFile, model_name: str | None = None) -> Resolver:
        """A resolver of rows for this task config. A caller of `submit` may use several task configs at once."""
        endpoint = self.mode.endpoints.endpoint
        endpoint = dataclasses.replace(endpoint, model_name=model_name or endpoint.model_name)
        return Resolver(config, endpoint, label=self._label, outage_timeout=self.options.outage_timeout)

    async def __aenter__(self) -> Self:
        return await self._stack.enter_async_context(self.running())

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    @contextlib.asynccontextmanager
    async def running(
        self, max_rollouts: int | None = None, sandboxes: Iterable[SandboxSpec] = ()
    ) -> AsyncIterator[Self]:
        """The same as `async with service`, for a caller that knows its rollouts in advance.

        No more workers and gateways start than `max_rollouts` need. The providers of `sandboxes` are checked first.
        """
        if self._running:
            raise BadInput("this Service is running already. Enter its `async with` block once.")
        options = self.options
        concurrency = min(options.concurrency, max_rollouts or options.concurrency)
        settings = ExecutorSettings(concurrency, options.outage_timeout, options.pause_timeout, options.prices)
        layout.make_log_dir(options.log_folder)
        dispatcher = Dispatcher(self.mode, concurrency, self.publish)
        async with (
            self._serving_metrics(),
            open_executor(options.workers, settings, dispatcher.receive) as dispatcher.executor,
        ):
            for spec in sandboxes:
                await dispatcher.check_provider(spec)
            async with self.mode.endpoints.open(concurrency) as self.sessions, dispatcher.serving(self.sessions):
                self._running = dispatcher
                try:
                    yield self
                finally:
                    self._running = None

    def metrics(self) -> Metrics:
        """The service's Prometheus metrics. Counting starts when this is first called."""
        from uni_agent.service.metrics import Metrics

        self._metrics = self._metrics or Metrics(self.activity)
        return self._metrics

    def _serving_metrics(self) -> contextlib.AbstractAsyncContextManager[None]:
        if (port := self.options.metrics_port) is None:
            return contextlib.nullcontext()
        return self.metrics().serving(self.options.metrics_host, port)

    @property
    def _dispatcher(self) -> Dispatcher:
        if not self._running:
            raise BadInput("this Service is not running. Use it inside `async with Service(...) as service:`.")
        return self._running

    async def rollout(self, row: Row, *, sampling: Mapping[str, Any] | None = None) -> Rollout:
        """Run one rollout of a row. `sampling` overrides values such as the temperature for this call.

        An infrastructure fault gives a rollout whose outcome is `error`. A bad row raises BadInput.
        """
        return await self._run(self.item(row, sampling))

    def rollouts(
        self, rows: Iterable[Row] | AsyncIterable[Row], n: int = 1, *, sampling: Mapping[str, Any] | None = None
    ) -> AsyncGenerator[Rollout, None]:
        """Run `n` rollouts of each row, and yield them in the order that they finish. Rows are read as needed.

        After a bad row no more are read. The rollouts in flight are still yielded, and then BadInput is raised.
        """
        if type(n) is not int or n < 1:
            raise BadInput(f"n must be a whole number from 1, not {n!r:.50}.")
        if isinstance(rows, Mapping | str | os.PathLike) or not isinstance(rows, Iterable | AsyncIterable):
            raise BadInput(f"rows must be an iterable of rows, such as a list of dicts, not a {type(rows).__name__}.")

        async def items() -> AsyncGenerator[Item, None]:
            async for number, row in self._numbered(rows):
                for item in self._items(row, f"row {number}", n, sampling):
                    yield item

        return as_finished(items(), self._run, self._dispatcher.concurrency)

    def paused(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Entered once no model request is in flight. New ones wait until it is left, and tools go on."""
        return self._dispatcher.paused()

    def stop(self, instance_id: str) -> int:
        """End this row's rollouts in flight as errors of the kind `stopped`. Returns how many those are."""
        return self._dispatcher.stop(str(instance_id))  # a row's id may be a number

    def item(self, row: Row, sampling: Mapping[str, Any] | None = None) -> Item:
        """One rollout of a row, checked and named, for `submit`."""
        return next(self._items(row, "the row", 1, sampling))

    async def submit(self, item: Item) -> Result:
        """Run a rollout that the caller has configured and named. `rollout` and the commands are built on this."""
        return await self._dispatcher.submit(item)

    async def check_provider(self, spec: SandboxSpec) -> None:
        """Raise BadInput if such sandboxes cannot start. This is done in any case before the first of them."""
        await self._dispatcher.check_provider(spec)

    def expect(self, specs: list[SandboxSpec]) -> None:
        """Pull the images of these sandboxes, which the next rollouts will need. It replaces the last such list."""
        self._dispatcher.executor.expect(specs)

    async def remove_leftovers(self, specs: Iterable[SandboxSpec]) -> None:
        """Remove the sandboxes that earlier launches left under these labels. Call it before the first rollout."""
        await self._dispatcher.executor.remove_leftovers(list(specs))

    def known_length(self, row: object) -> float:
        """By how many seconds this row's last rollout was longer than the average; 0 if it has had none."""
        return self._dispatcher.lengths.above_average(str(dig(row, *TASK.split("."), "metadata", "instance_id")))

    def publish(self, event: Event) -> None:
        self.activity.on_event(event)
        if self._metrics:
            self._metrics.on_event(event)
        if self._on_event:
            try:
                self._on_event(event)
            except Exception:
                log.exception("on_event raised an exception for a '%s' event. The rollouts go on.", event.type)

    async def _numbered(self, rows: Iterable[Row] | AsyncIterable[Row]) -> AsyncIterator[tuple[int, Row]]:
        """Yield each row with its number. If `rows` is a list, those that are known to be long come first."""
        numbers = itertools.count(1)
        if isinstance(rows, AsyncIterable):
            async for row in rows:
                yield next(numbers), row
            return
        pairs: Iterable[tuple[int, Row]] = zip(numbers, rows, strict=False)
        for pair in sorted(pairs, key=lambda each: -self.known_length(each[1])) if isinstance(rows, list) else pairs:
            yield pair

    async def _run(self, item: Item) -> Rollout:
        return Rollout.of(await self.submit(item))

    def _items(self, row: Row, place: str, n: int, sampling: Mapping[str, Any] | None) -> Iterator[Item]:
        config = with_sampling(self.resolver.resolve(checked_row(row, place), place), sampling)
        uid = f"{config.instance_id[:60]}.{os.urandom(6).hex()}"  # the same row may come again, as in each epoch
        for index in range(n):
            log_id = layout.log_id(self.options.run_id, uid, index)
            yield Item(config, uid, index, log_id, self.options.log_folder, keep_work=True)
