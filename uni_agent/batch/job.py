"""What a batch run is asked to do. `regrade` and `run-verl` change how its rollouts are submitted."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any

from uni_agent.batch.manifest import build_manifest
from uni_agent.batch.options import RunOptions
from uni_agent.batch.plan import Plan
from uni_agent.batch.rows import open_rows
from uni_agent.errors import BadInput
from uni_agent.results.outputs import Input
from uni_agent.service.events import Publish
from uni_agent.service.item import Item, Result
from uni_agent.service.mode import Endpoints, Mode, endpoints_for
from uni_agent.service.options import flag_name, parse_options
from uni_agent.service.service import Service

Submit = Callable[[Item], Awaitable[Result]]


class Job:
    def __init__(
        self, options: RunOptions, endpoints: Endpoints, rows: Iterable[Any] | None = None, task_config: Any = None
    ) -> None:
        """`rows` and `task_config` are values that take the place of the two paths in `options`."""
        self.options = options
        self.notes: list[str] = []  # for the summary
        self._endpoints = endpoints
        self._rows = options.data_path if rows is None else rows
        self._task_config: Any = options.task_config if task_config is None else task_config
        for name, value in (("data_path", self._rows), ("task_config", self._task_config)):
            if value is None:
                raise BadInput(f"{flag_name(name)}: is missing. Add it.")

    @classmethod
    def of(cls, given: dict[str, Any]) -> Job:
        """The job of `uni-agent run`, from its flags or from the arguments of `uni_agent.run`."""
        values = {
            name: given[name]
            for name in ("data_path", "task_config")
            if not isinstance(given.get(name), str | os.PathLike | None)
        }
        options = parse_options(RunOptions, given | dict.fromkeys(values))
        if "data_path" in values:
            options = options.model_copy(update={"data_path": None})  # not the environment's
        return cls(options, endpoints_for(options), values.get("data_path"), values.get("task_config"))

    def inputs(self) -> list[Input]:
        """The user's files that it reads."""
        options = self.options
        return [
            ("data file", options.data_path),
            ("task config", options.task_config),
            ("chat template", options.chat_template),
        ]

    def service(self, salt: str = "", on_event: Publish | None = None) -> Service:
        return Service(self._task_config, Mode(self.options, self._endpoints, salt), on_event=on_event)

    @contextlib.contextmanager
    def plan(self, service: Service) -> Iterator[Plan]:
        with open_rows(self._rows) as rows:
            yield Plan(rows, self.options, service.resolver)

    def about(self, plan: Plan) -> dict[str, Any]:
        """What the journal and the result say of the run as a whole."""
        path = self._endpoints.model_path
        names = [config.agent.model.model_name for config in plan.first.values() if config.make_agent().needs_model]
        served = next(filter(None, names), None)
        return {
            "data_path": self.options.data_path,
            "task_config": self.options.task_config,
            "model_path": path,
            "served_model_name": served or path,
            **({"prices": dataclasses.asdict(prices)} if (prices := self.options.prices) else {}),
            "manifest": build_manifest(plan, path or served) | self._endpoints.manifest(),
        }

    @contextlib.asynccontextmanager
    async def running(self, service: Service, plan: Plan, rollouts: int) -> AsyncIterator[Submit]:
        """Start the service for this many rollouts. BadInput from here means that nothing has run."""
        async with service.running(rollouts, plan.sandboxes.values()):
            yield service.submit
