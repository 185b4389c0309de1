"""Turn SWE-Gym rows into the rows that `uni-agent run` takes."""

from __future__ import annotations

import sys

from uni_agent.tasks.patch.preprocess import TaskSet, needs_target_tests
from uni_agent.tasks.swe_gym.task import GymTask

SET = TaskSet(
    name="swe_gym",
    task=GymTask,
    dataset="SWE-Gym/SWE-Gym",
    split="train",
    file_name="swe_gym.parquet",
    adapt=needs_target_tests,
)

if __name__ == "__main__":
    sys.exit(SET.main())
