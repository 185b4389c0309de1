"""The rows that `uni-agent run` takes, and the parquet file of them, written in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson

from uni_agent.errors import BadInput
from uni_agent.files import replacing
from uni_agent.tasks.patch.git import WORKDIR

GROUP_SIZE = 16 << 20  # characters in a row group; a reader holds one group at a time
PROMPT = f"""Resolve this issue in the repository at {WORKDIR}.

Edit the source files there. The project and its dependencies are installed, so you can run its code and its tests. \
Your change is judged by tests that you cannot see, so changing tests or their settings does not help.

<issue>
{{}}
</issue>"""


def make_row(family: str, source: str, image: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Every value of the metadata becomes text, so that the rows of all families fit into one parquet file."""
    texts = {key: value if isinstance(value, str) else orjson.dumps(value).decode() for key, value in metadata.items()}
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": PROMPT.format(metadata["problem_statement"])}],
        "extra_info": {"tools_kwargs": {"task": {"name": family, "sandbox": {"image": image}, "metadata": texts}}},
    }


def metadata_of(row: Mapping[str, Any]) -> dict[str, str]:
    metadata: dict[str, str] = row["extra_info"]["tools_kwargs"]["task"]["metadata"]
    return metadata


def write(rows: Iterable[dict[str, Any]], keys: Iterable[str], target: Path) -> int:
    """Write the file whole or not at all, and return the number of rows. `keys` are those of the metadata."""
    import pyarrow
    import pyarrow.parquet

    example = make_row("", "", "", dict.fromkeys(keys, ""))
    schema, count = pyarrow.Table.from_pylist([example]).schema, 0
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file, pyarrow.parquet.ParquetWriter(file, schema, write_statistics=False) as writer:
            for group in _groups(rows):
                writer.write_table(pyarrow.Table.from_pylist(group, schema))
                count += len(group)
    except OSError as error:
        raise BadInput(f"cannot write {target}: {error.strerror or error}. Choose another --local-save-dir.") from None
    return count


def _groups(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += 2000 + sum(map(len, metadata_of(row).values()))
        if size >= GROUP_SIZE:
            yield group
            group, size = [], 0
    if group:
        yield group
