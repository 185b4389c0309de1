"""Turn R2E-Gym rows, which have no id, patch or lists of tests, into the rows that `uni-agent run` takes."""

from __future__ import annotations

import difflib
import io
import re
import sys

from pydantic import BaseModel, Json

from uni_agent.schema import parse
from uni_agent.tasks.patch.preprocess import LeftOut, Record, TaskSet
from uni_agent.tasks.patch.steering import LANGUAGES
from uni_agent.tasks.r2e_gym.parser import Summary, plain
from uni_agent.tasks.r2e_gym.task import R2eTask

_IS_TEST = LANGUAGES["python"].tests.search


class File(BaseModel):
    path: str


class Header(BaseModel):
    file: File
    misc_line: str | None = None  # such as "new file mode 100644"


class FileDiff(BaseModel):
    header: Header
    old_file_content: str | None = None
    new_file_content: str | None = None
    is_binary_file: bool = False


class Commit(BaseModel):
    file_diffs: list[FileDiff]


class MakersRun(BaseModel):
    old_commit_res_stdout: str | None = None


class PublishedRow(BaseModel):
    repo_name: str
    commit_hash: str
    problem_statement: str = ""
    expected_output_json: Json[dict[str, str]] | dict[str, str]
    parsed_commit_content: Json[Commit] | Commit
    execution_result_content: Json[MakersRun] | MakersRun = MakersRun()


def _adapt(record: Record) -> Record:
    row = parse(PublishedRow, record)
    if not row.expected_output_json:
        raise LeftOut("no expected test results")
    source = [diff for diff in row.parsed_commit_content.file_diffs if not _IS_TEST(diff.header.file.path)]
    if not (patch := "".join(_git_diff(diff) for diff in source if not diff.is_binary_file)):
        raise LeftOut("a commit that changes nothing but tests")
    if not (targets := _changed_by_the_fix(row.expected_output_json, row.execution_result_content)):
        raise LeftOut("a fix that changes no test's status")
    issue = re.search(r"\[ISSUE\](.*?)(\[/ISSUE\]|\Z)", row.problem_statement, re.DOTALL)
    return {
        "instance_id": record.get("instance_id") or f"{row.repo_name}__{row.commit_hash}",
        "repo": row.repo_name,
        "problem_statement": (issue[1] if issue else row.problem_statement).strip(),
        "patch": patch,
        "expected_output_json": row.expected_output_json,
        "FAIL_TO_PASS": targets,
    }


def _changed_by_the_fix(expected: dict[str, str], run: MakersRun) -> list[str]:
    parser = Summary()
    before = dict(result for line in (run.old_commit_res_stdout or "").splitlines() for result in parser(line))
    after = {plain(name): status for name, status in expected.items()}
    changed = [name for name, status in after.items() if before.get(name) != status]
    # If the fix only removes a result, such as an error in collecting a file, no one test stands for it.
    return changed or (list(after) if before != after else [])


def _git_diff(diff: FileDiff) -> str:
    path, mode = diff.header.file.path, diff.header.misc_line or ""
    old, new = (
        io.StringIO(text or "", newline="\n").readlines() for text in (diff.old_file_content, diff.new_file_content)
    )
    added, deleted = mode.startswith("new file mode"), mode.startswith("deleted file mode")
    if old == new and not (added or deleted):
        return ""
    lines = difflib.unified_diff(
        old, new, "/dev/null" if added else f"a/{path}", "/dev/null" if deleted else f"b/{path}"
    )
    body = "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)
    return f"diff --git a/{path} b/{path}\n" + (mode + "\n" if added or deleted else "") + body


SET = TaskSet(
    name="r2e_gym",
    task=R2eTask,
    dataset="R2E-Gym/R2E-Gym-Subset",
    split="train",
    file_name="r2e_gym.parquet",
    adapt=_adapt,
    derives_image=False,
)

if __name__ == "__main__":
    sys.exit(SET.main())
