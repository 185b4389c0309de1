"""Grade a run's saved patches again, as a new run with no model calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import AsyncIterator
from typing import Any

import orjson

from uni_agent.batch.job import Job, Submit
from uni_agent.batch.manifest import HIDDEN
from uni_agent.batch.options import RunOptions
from uni_agent.batch.plan import Plan
from uni_agent.config import RunEndpoint, TaskConfigFile
from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.files import replacing, user_path
from uni_agent.results import layout
from uni_agent.results.default_folder import check_not_left_behind, default_log_dir
from uni_agent.results.journal import read_evaluation
from uni_agent.results.saved_work import SavedWork
from uni_agent.service.events import Finished
from uni_agent.service.item import Item, Result
from uni_agent.service.mode import Endpoints
from uni_agent.service.options import parse_options
from uni_agent.service.service import Service

# The files that belong to the old grading. The new run's folder gets a copy of all others.
NOT_COPIED = (layout.RECORD, layout.GRADE, layout.TEST_OUTPUT, layout.TASK_LOG, layout.FRAMEWORK_LOG, layout.ATTEMPTS)


class RegradeJob(Job):
    """Data and config are the old run's unless given."""

    def __init__(self, run_id: str, new_run_id: str | None, given: dict[str, Any]) -> None:
        given = {name: value for name, value in given.items() if value is not None}
        if "log_dir" not in given:
            given["log_dir"] = default_log_dir()
        self._log_dir = user_path(given["log_dir"])
        check_not_left_behind(self._log_dir, run_id)
        self._old = old = read_evaluation(self._log_dir, run_id)
        if not old.rows:
            raise BadInput(f"run '{run_id}' never started, so it has no patches.")
        if new_run_id == run_id:
            raise BadInput("--new-run-id must differ from --run-id: the old run stays as it is.")
        if not old.about["manifest"]["data_file"] and "data_path" not in given:
            raise BadInput(f"run '{run_id}' was given its rows as a list. Save them to a file, and give --data-path.")
        self._own_config = "task_config" in given
        inherited = {
            "data_path": old.about["manifest"]["data_file"],
            "task_config": layout.journal_path(self._log_dir, run_id),  # the old file may be gone
            "instance_ids": [row.instance_id for row in old.rows],
            "limit": len(old.rows),
            "n": old.n,
            "run_id": new_run_id or f"{run_id[:50]}-regrade-{layout.new_run_id()}",
        }
        options = parse_options(RunOptions, {**inherited, **given})
        config = None if self._own_config else self._stored_config(options)
        super().__init__(options, Endpoints(RunEndpoint(by_session=True)), task_config=config)

    def _stored_config(self, options: RunOptions) -> TaskConfigFile:
        entries = self._old.about["manifest"]["config"]
        needed = [entry.get(key) for entry in entries.values() for key in ("sandbox", "metadata")]
        if HIDDEN.encode() in orjson.dumps(needed):
            raise BadInput(f"run '{self._old.run_id}' did not store the secrets in its config. Give --task-config.")
        name = f"the task config of run '{self._old.run_id}'"
        config = TaskConfigFile.of(list(entries.values()), name, options.set)
        earlier = self._old.about["manifest"].get("set_over_rows", ())
        return dataclasses.replace(config, set_keys=(*earlier, *config.set_keys))

    def about(self, plan: Plan) -> dict[str, Any]:
        plan.require_patch_tasks()
        about, old = super().about(plan), self._old.about
        about["manifest"] |= {key: old["manifest"][key] for key in ("model", "gateway") if key in old["manifest"]}
        about["manifest"]["regraded_from"] = self._old.run_id
        kept = ["model_path", "served_model_name", *([] if self._own_config else ["task_config"])]
        return about | {key: old[key] for key in kept}

    @contextlib.asynccontextmanager
    async def running(self, service: Service, plan: Plan, rollouts: int) -> AsyncIterator[Submit]:
        async with super().running(service, plan, rollouts):
            yield functools.partial(self._regrade, service)

    async def _regrade(self, service: Service, item: Item) -> Result:
        work = self._old_work(item)
        if isinstance(work, SavedWork):
            return await service.submit(dataclasses.replace(item, saved=work, earlier_usage=work.record.usage))
        service.publish(Finished(work.record, work.fault, **item.identity))
        return work

    def _old_work(self, item: Item) -> SavedWork | Result:
        """What the old run's agent left to grade, or the result if there is nothing."""
        assert item.folder
        before = self._old.records.get((item.uid, item.rollout_index))
        if not before or not (before.has_verdict or before.error_kind == Kind.GRADING_FAILED):
            why = f"the agent did not finish in run '{self._old.run_id}' (resume that run first)"
            return _not_regradable(item, f"{why}: {before.error}" if before else why)
        source = self._log_dir / layout.log_id(self._old.run_id, item.uid, item.rollout_index)
        if before.has_verdict and not (source / layout.PATCH).exists() and before.flags and not before.reward:
            return Result(dataclasses.replace(before, log_id=item.log_id))  # it wrecked its work, and left no patch
        try:
            work = SavedWork.read(source, before)
            item.folder.mkdir(exist_ok=True)
            for path in source.iterdir():
                if path.name not in NOT_COPIED and path.is_file():
                    with path.open("rb") as old, replacing(item.folder / path.name, sync=False) as new:
                        shutil.copyfileobj(old, new)
        except OSError as error:
            return _not_regradable(item, f"{error.filename}: {error.strerror}")
        return work


def _not_regradable(item: Item, why: str) -> Result:
    record, fault = item.new_record(1), Fault(Kind.NOT_REGRADABLE, why)
    record.set_error(fault)
    return Result(record, fault)
