"""Grade a run's saved patches again, as a new run with no model calls."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import orjson

from uni_agent.batch.backend import Backend, Submitter
from uni_agent.batch.manifest import HIDDEN
from uni_agent.batch.options import RunOptions, parse_options
from uni_agent.batch.plan import Plan
from uni_agent.config import RunEndpoint, TaskConfigFile
from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.results import layout
from uni_agent.results.default_folder import check_not_left_behind, default_log_dir
from uni_agent.results.journal import Run, read_run
from uni_agent.service.attempt import set_error
from uni_agent.service.item import Item, Result, SavedWork


class RegradeBackend(Backend):
    """Data and config are the old run's unless given."""

    def __init__(self, run_id: str, new_run_id: str | None, given: dict[str, Any]) -> None:
        given = {name: value for name, value in given.items() if value is not None}
        if "log_dir" not in given:
            given["log_dir"] = default_log_dir()
        self._log_dir = Path(given["log_dir"]).expanduser()
        check_not_left_behind(self._log_dir, run_id)
        self._old = old = read_run(self._log_dir, run_id)
        if not old.rows:
            raise BadInput(f"run '{run_id}' never started, so it has no patches.")
        if new_run_id == run_id:
            raise BadInput("--new-run-id must differ from --run-id: the old run stays as it is.")
        self._own_config = "task_config" in given
        inherited = {
            "data_path": old.about["manifest"]["data_file"],
            "task_config": layout.journal_path(self._log_dir, run_id),  # the old file may be gone
            "instance_ids": [row.instance_id for row in old.rows],
            "limit": len(old.rows),
            "n": old.n,
            "run_id": new_run_id or f"{run_id[:50]}-regrade-{layout.new_run_id()}",
        }
        super().__init__(parse_options(RunOptions, {**inherited, **given}))

    def task_config(self) -> TaskConfigFile:
        if self._own_config:
            return super().task_config()
        entries = self._old.about["manifest"]["config"]
        needed = [entry.get(key) for entry in entries.values() for key in ("sandbox", "metadata")]
        if HIDDEN.encode() in orjson.dumps(needed):
            raise BadInput(f"run '{self._old.run_id}' did not store the secrets in its config. Give --task-config.")
        name = f"the task config of run '{self._old.run_id}'"
        return TaskConfigFile.of(list(entries.values()), name, self.options.set)

    def endpoint(self) -> RunEndpoint:
        return RunEndpoint(by_session=True)

    def about(self, plan: Plan) -> dict[str, Any]:
        for name, config in plan.first.items():
            if not config.make_task().graded_by_patch:
                raise BadInput(f"tasks of the family '{name}' are graded in the agent's sandbox, and leave no patch.")
        about, old = super().about(plan), self._old.about
        about["manifest"] |= {key: old["manifest"][key] for key in ("model", "gateway") if key in old["manifest"]}
        about["manifest"]["regraded_from"] = self._old.run_id
        kept = ["model_path", "served_model_name", *([] if self._own_config else ["task_config"])]
        return about | {key: old[key] for key in kept}

    @contextlib.asynccontextmanager
    async def open(self, plan: Plan, concurrency: int, resumed: bool) -> AsyncIterator[Submitter]:
        async with super().open(plan, concurrency, resumed) as runner:
            yield _Regrader(self._old, self._log_dir, runner)


@dataclasses.dataclass(frozen=True)
class _Regrader:
    old: Run
    log_dir: Path
    runner: Submitter

    async def submit(self, item: Item) -> Result:
        before, record = self.old.records.get((item.uid, item.rollout_index)), item.new_record(1)
        try:
            if not before or not (before.has_verdict or before.error_kind == Kind.GRADING_FAILED):
                why = f"the agent did not finish in run '{self.old.run_id}' (resume that run first)"
                raise Fault(Kind.NOT_REGRADABLE, f"{why}: {before.error}" if before else why)
            source = self.log_dir / layout.log_id(self.old.run_id, item.uid, item.rollout_index)
            if before.has_verdict and not (source / layout.PATCH).exists() and before.flags and not before.reward:
                return Result(dataclasses.replace(before, log_id=item.log_id))  # it wrecked its work, and left no patch
            patch = self._copy(source, item)
        except Fault as fault:
            set_error(record, fault)
            return Result(record, fault)
        return await self.runner.submit(dataclasses.replace(item, saved=SavedWork(before, patch)))

    def _copy(self, source: Path, item: Item) -> bytes:
        assert item.folder
        try:
            patch = (source / layout.PATCH).read_bytes()
            item.folder.mkdir(exist_ok=True)
            for name in (layout.PATCH, layout.TRAJECTORY, layout.TOKENS):
                if (source / name).exists():
                    shutil.copyfile(source / name, item.folder / name)
        except OSError as error:
            raise Fault(Kind.NOT_REGRADABLE, f"{error.filename}: {error.strerror}") from None
        return patch
