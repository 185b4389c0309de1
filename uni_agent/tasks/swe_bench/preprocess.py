"""Turn SWE-bench rows into the rows that `uni-agent run` takes."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson

from uni_agent.errors import BadInput
from uni_agent.files import read_records
from uni_agent.schema import KeyProblem, parse
from uni_agent.tasks import preprocessing
from uni_agent.tasks.swe_bench.git import WORKDIR
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.specs import image_of

DATASET = "princeton-nlp/SWE-bench_Verified"
FILE_NAME = "swe_bench_verified.parquet"
PROMPT = f"""Resolve this issue in the repository at {WORKDIR}.

Edit the source files there. The project and its dependencies are installed, so you can run its code and its tests. \
Your change is judged by tests that you cannot see, so changing tests or their settings does not help.

<issue>
{{}}
</issue>"""

# The `datasets` library knows more layouts, but it adds 125 MB to an install (with pandas and numpy), takes 0.8 s to
# import and needs pyarrow 24. These patterns cover the layouts that the hub itself writes.
_TEST_SPLIT = ["test.parquet", "test-*.parquet", "*/test.parquet", "*/test-*.parquet", "test/*.parquet"]
_FILE_SUFFIXES = (".parquet", ".jsonl", ".json")


class SourceRow(SweBenchMetadata):
    problem_statement: str
    image: str = ""


def convert(record: dict[str, Any], source: str) -> dict[str, Any]:
    row = parse(SourceRow, {key: value for key, value in record.items() if value is not None})
    if not row.problem_statement.strip():
        raise KeyProblem("problem_statement", "is empty, so the agent would have nothing to work from.")
    names = ("instance_id", "repo", "version", "base_commit", "patch", "test_patch", "problem_statement")
    metadata = {name: getattr(row, name) for name in names}
    metadata |= {name: orjson.dumps(getattr(row, name)).decode() for name in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    metadata |= {name: getattr(row, name) for name in ("eval_script", "log_parser") if getattr(row, name)}
    image = row.image.removesuffix(":latest") or image_of(row.instance_id)
    task = {"name": "swe_bench", "sandbox": {"image": image}, "metadata": metadata}
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": PROMPT.format(row.problem_statement)}],
        "extra_info": {"tools_kwargs": {"task": task}},
    }


def read_rows(source: str, limit: int | None) -> list[dict[str, Any]]:
    records = list(itertools.islice(_records(source), limit))
    if not records:
        raise BadInput(f"{source} has no rows.")
    rows, seen = [], dict[str, str]()
    for place, record in preprocessing.with_progress(records):
        try:
            row = convert(record, source)
        except KeyProblem as problem:
            raise BadInput(f"{place}: {problem}") from None
        name = row["extra_info"]["tools_kwargs"]["task"]["metadata"]["instance_id"]
        if seen.setdefault(name, place) != place:
            raise BadInput(f"{place}: instance_id '{name}' is also that of {seen[name]}. Remove one of the two.")
        rows.append(row)
    return rows


def _records(source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in _files(source):
        for place, record in read_records(path):
            if "extra_info" in record and "instance_id" not in record:
                raise BadInput(f"{path} is already preprocessed. Give it to `uni-agent run` as --data-path.")
            yield f"{path}, {place}", record


def _files(source: str) -> list[Path]:
    path = Path(os.path.expanduser(source))
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(_FILE_SUFFIXES)
    if is_name and not os.path.exists(path):
        path = _download(source)
    if not os.path.isdir(path):
        return [path]
    files = sorted({file for pattern in _TEST_SPLIT for file in path.glob(pattern)})
    if not files:
        raise BadInput(f"{source} has no split `test` in parquet. Give --dataset a parquet or JSON Lines file.")
    return files


def _download(name: str) -> Path:
    """Download a data set's test split, or find it in the cache if the hub cannot be reached."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        folder = Path(snapshot_download(name, repo_type="dataset", allow_patterns=_TEST_SPLIT))
    except RepositoryNotFoundError:
        raise BadInput(
            f"'{name}' is neither a file nor a Hugging Face data set that you can read. "
            "Check --dataset, and set HF_TOKEN if the data set is private."
        ) from None
    except Exception as error:  # noqa: BLE001  (which HTTP client's errors come through depends on the hub's version)
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise BadInput(
            f"cannot download the data set '{name}' from Hugging Face ({reason}). Check the network, set HF_ENDPOINT "
            "to a mirror, or give --dataset a local parquet or JSON Lines file."
        ) from None
    if not folder.is_dir():
        raise BadInput(f"{name} has no split `test` in parquet. Give --dataset a parquet or JSON Lines file.")
    return folder


def main(argv: Sequence[str] | None = None) -> int:
    parser = preprocessing.make_parser(__package__, __doc__, FILE_NAME)
    parser.add_argument(
        "--dataset",
        default=DATASET,
        metavar="SOURCE",
        help="a Hugging Face data set, or a parquet or JSON Lines file (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    source, target = (os.path.realpath(os.path.expanduser(path)) for path in (args.dataset, args.local_save_dir))
    if source == os.path.join(target, FILE_NAME):
        parser.error(f"{args.dataset} would be overwritten. Choose another --local-save-dir.")
    return preprocessing.run(lambda: read_rows(args.dataset, args.max_instances), args.local_save_dir, FILE_NAME)


if __name__ == "__main__":
    sys.exit(main())
