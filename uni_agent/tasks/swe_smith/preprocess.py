"""Turn SWE-smith rows into the rows that `uni-agent run` takes."""

from __future__ import annotations

import sys

from uni_agent.tasks.patch.preprocess import LeftOut, Record, TaskSet, needs_target_tests
from uni_agent.tasks.swe_smith.task import SmithTask, profile_of


def _adapt(record: Record) -> Record:
    repo, patch = record.get("repo"), record.get("patch")
    if isinstance(repo, str) and isinstance(patch, str):
        if not (profile := profile_of(repo, patch)):
            raise LeftOut("a repository whose test command or log parser is not known")
        if profile.runs_old_binaries:
            raise LeftOut("a repository whose tests can pass without building the patch")
    return needs_target_tests(record)


SET = TaskSet(
    name="swe_smith",
    task=SmithTask,
    dataset="SWE-bench/SWE-smith",
    split="train",
    file_name="swe_smith.parquet",
    adapt=_adapt,
    derives_image=False,
)

if __name__ == "__main__":
    sys.exit(SET.main())
