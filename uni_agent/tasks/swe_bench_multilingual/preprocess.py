"""Turn SWE-bench Multilingual rows into the rows that `uni-agent run` takes."""

from __future__ import annotations

import sys

from uni_agent.tasks.patch.preprocess import TaskSet
from uni_agent.tasks.swe_bench_multilingual.task import MultilingualTask

SET = TaskSet(
    name="swe_bench_multilingual",
    task=MultilingualTask,
    dataset="SWE-bench/SWE-bench_Multilingual",
    split="test",
    file_name="swe_bench_multilingual.parquet",
    optional_keys=("eval_script", "log_parser"),
    unwritten_keys=("eval_type",),
)

if __name__ == "__main__":
    sys.exit(SET.main())
