"""Turn SWE-rebench rows into the rows that `uni-agent run` takes."""

from __future__ import annotations

import sys

from uni_agent import jsontext
from uni_agent.schema import KeyProblem
from uni_agent.tasks.patch.preprocess import Record, TaskSet, needs_target_tests
from uni_agent.tasks.swe_rebench.task import RebenchTask

_COMMANDS = ("install", "eval_commands", "test_cmd", "log_parser")


def _adapt(record: Record) -> Record:
    config = record.get("install_config", {})
    config = jsontext.loads_or_none(config) if isinstance(config, str) else config
    if not isinstance(config, dict):
        raise KeyProblem("install_config", "must be a mapping that holds test_cmd.")
    return needs_target_tests(record) | {key: config[key] for key in _COMMANDS if config.get(key) is not None}


SET = TaskSet(
    name="swe_rebench",
    task=RebenchTask,
    dataset="nebius/SWE-rebench",
    split="filtered",
    file_name="swe_rebench_filtered.parquet",
    adapt=_adapt,
    derives_image=False,
)

if __name__ == "__main__":
    sys.exit(SET.main())
