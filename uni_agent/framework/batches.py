"""A trainer's batch, as prompts that the runner can take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensordict import NonTensorData, NonTensorStack

from uni_agent.config.rows import dig
from uni_agent.config.values import plain_value
from uni_agent.errors import BadInput
from uni_agent.framework.transfer import Group


@dataclass(frozen=True)
class Prompt:
    group: Group
    n: Any  # None: as the config says
    do_sample: bool
    agent_name: Any

    def row(self) -> dict[str, Any]:
        return dict(plain_value(self.raw_row(), f"prompt {self.group.uid}"))

    def raw_row(self) -> dict[str, Any]:
        """The row that it was read from."""
        return row_of(self.group.fields)


def row_of(fields: dict[str, Any]) -> dict[str, Any]:
    """Our row, from the fields that verl's data set makes of it."""
    task = dig(fields, "tools_kwargs", "task") or dig(fields, "extra_info", "tools_kwargs", "task")
    extra = {"tools_kwargs": {"task": task}}
    return {"prompt": fields.get("raw_prompt"), "extra_info": extra, "data_source": fields.get("data_source")}


def prompts_of(batch: Any) -> list[Prompt]:
    """The batch is left as it is."""
    if "uid" not in batch:
        raise BadInput("the batch has no `uid`. Give each prompt one, with no underscore in it.")
    return [_prompt({key: _cell(column, at) for key, column in batch.items()}) for at in range(len(batch))]


def group_of(fields: dict[str, Any], *, validate: bool) -> Group:
    """verl's validation and reward managers read `data_source` and `reward_model`, which our rows may lack."""
    defaults = {"global_steps": 0, "data_source": "unknown", "reward_model": {"ground_truth": None}}
    return Group(fields | {name: value for name, value in defaults.items() if fields.get(name) is None}, validate)


def _prompt(fields: dict[str, Any]) -> Prompt:
    validate, do_sample = bool(fields.pop("validate", False)), bool(fields.pop("__do_sample__", True))
    n, agent_name = fields.pop("__rollout_n__", None), fields.pop("agent_name", None)
    return Prompt(group_of(fields, validate=validate), n, do_sample, agent_name)


def _cell(column: Any, at: int) -> Any:
    if isinstance(column, NonTensorStack):
        return column[at].data
    return column.data if isinstance(column, NonTensorData) else column[at]
