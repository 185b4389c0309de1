"""Grade the patches of a SWE-bench predictions file, as a run with no model calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any

from uni_agent.agents.prediction import PredictionConfig
from uni_agent.batch.job import Job, Submit
from uni_agent.batch.options import RunOptions, StoredPath
from uni_agent.batch.plan import Plan
from uni_agent.batch.predictions import Predictions
from uni_agent.batch.rows import open_rows
from uni_agent.config import RunEndpoint
from uni_agent.results import layout
from uni_agent.results.compare import some
from uni_agent.results.outputs import Input
from uni_agent.results.record import Outcome, Stop
from uni_agent.results.recorder import Recorder
from uni_agent.service.events import Finished
from uni_agent.service.item import Item, Result
from uni_agent.service.mode import Endpoints
from uni_agent.service.options import Flag
from uni_agent.service.service import Service


class GradeOptions(RunOptions):
    predictions: Annotated[StoredPath, Flag("FILE", "the patches: JSON Lines, a JSON list, or a JSON object by id")]


class GradeJob(Job):
    def __init__(self, options: GradeOptions) -> None:
        super().__init__(options, Endpoints(RunEndpoint(by_session=True)))
        self._predictions = Predictions(options.predictions)
        self._predictions_file = os.path.abspath(os.path.expanduser(options.predictions))

    def inputs(self) -> list[Input]:
        return [*super().inputs(), ("predictions file", self._predictions_file)]

    @contextlib.contextmanager
    def plan(self, service: Service) -> Iterator[Plan]:
        with open_rows(self._rows) as rows:
            plan = Plan(rows, self.options, service.resolver, only=self._predictions.patches.keys())
            plan.require_patch_tasks()
            if plan.left_out:
                self.notes.append(f"Rows with no prediction, which the score leaves out: {some(plan.left_out)}.")
            unknown = sorted(self._predictions.patches.keys() - {row.instance_id for row in plan.rows})
            if unknown and not self.options.limit and not self.options.instance_ids:
                self.notes.append(f"Predictions for which {rows.name} has no row: {some(unknown)}.")
            yield plan

    def about(self, plan: Plan) -> dict[str, Any]:
        about, predictions = super().about(plan), self._predictions
        about["manifest"] |= {"model": predictions.model, "predictions_sha256": predictions.sha256}
        about["manifest"]["predictions_file"] = self._predictions_file
        return about | {"served_model_name": predictions.model, "rows_without_prediction": len(plan.left_out)}

    @contextlib.asynccontextmanager
    async def running(self, service: Service, plan: Plan, rollouts: int) -> AsyncIterator[Submit]:
        async with super().running(service, plan, rollouts):
            yield functools.partial(self._grade, service)

    async def _grade(self, service: Service, item: Item) -> Result:
        if patch := self._predictions.patches[item.config.instance_id]:
            config = dataclasses.replace(item.config, agent=PredictionConfig(patch=patch))
            return await service.submit(dataclasses.replace(item, config=config))
        record = item.new_record(1)
        record.stop_reason = Stop.SUBMITTED.value
        with contextlib.suppress(OSError), contextlib.closing(Recorder(item.folder, record)) as recorder:
            recorder.save(layout.PATCH, b"")  # a full disk is the journal's to report
        record.outcome, record.reward, record.flags = Outcome.WRONG_ANSWER, 0.0, ["empty_patch"]
        record.finished_at = time.time()
        service.publish(Finished(record, None, **item.identity))
        return Result(record)
