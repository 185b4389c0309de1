"""Turn SWE-bench rows into the rows that `uni-agent run` takes."""

from __future__ import annotations

import sys

from uni_agent.tasks.patch.preprocess import TaskSet
from uni_agent.tasks.swe_bench.task import SweBenchTask

FILE_NAME = "swe_bench_verified.parquet"
SET = TaskSet(
    name="swe_bench",
    task=SweBenchTask,
    dataset="princeton-nlp/SWE-bench_Verified",
    split="test",
    file_name=FILE_NAME,
    optional_keys=("eval_script", "log_parser"),
    unwritten_keys=("eval_type",),
)
convert, main = SET.convert, SET.main

if __name__ == "__main__":
    sys.exit(main())
