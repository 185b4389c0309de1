"""The rows of some runs whose resolve rate lies in a range."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from uni_agent.batch.plan import with_uids
from uni_agent.batch.rows import open_rows
from uni_agent.errors import BadInput
from uni_agent.files import user_path
from uni_agent.results import tables
from uni_agent.results.journal import Run
from uni_agent.results.record import Outcome
from uni_agent.results.report import finished_records


class Selection:
    """A row's verdicts in all the runs are pooled. Rows of different files are the same if their ids are."""

    def __init__(self, runs: Sequence[Run], least: float, most: float, data_paths: Sequence[str] = ()) -> None:
        planned = {row.uid for run in runs for row in run.rows}
        finished = [record for run in runs for record in finished_records(run)]
        verdicts = [record for record in finished if record.has_verdict]
        graded = Counter(record.uid for record in verdicts)
        resolved = Counter(record.uid for record in verdicts if record.outcome is Outcome.RESOLVED)
        rates = {uid: resolved[uid] / count for uid, count in graded.items()}
        self.uids = {uid for uid, rate in rates.items() if least <= rate <= most}
        self.planned, self.without_verdict = len(planned), len(planned) - len(graded)
        self.below = sum(rate < least for rate in rates.values())
        self.above = sum(rate > most for rate in rates.values())
        self.pending = sum(len(run.rows) * run.n for run in runs) - len(finished)
        self._sources = _find_sources(runs, data_paths)
        _check_poolable(runs)

    def write(self, path: Path) -> None:
        tables.write_table(path, self._rows(), self._schema)

    def _rows(self) -> Iterator[dict[str, Any]]:
        left = set(self.uids)
        for source, run in self._sources:
            wanted = left & {row.uid for row in run.rows}
            left -= wanted
            if wanted:
                with open_rows(source) as rows:
                    found = with_uids(rows, run.about["manifest"]["config"])
                    yield from (row for uid, _, _, row in found if uid in wanted)

    def _schema(self) -> Any:
        """That of the source, if there is one parquet file, so that no column changes its type."""
        import pyarrow.parquet

        sources = {source for source, _ in self._sources}
        try:
            return pyarrow.parquet.read_schema(user_path(*sources)) if len(sources) == 1 else self._inferred()
        except pyarrow.ArrowInvalid:  # it is JSON Lines
            return self._inferred()

    def _inferred(self) -> Any:
        return tables.schema_of(self._rows())


def _check_poolable(runs: Sequence[Run]) -> None:
    """Rows with the same id are told apart by their order, which holds only within one file."""
    for run, other in itertools.permutations(runs, 2):
        if run.about["manifest"]["data_sha256"] != other.about["manifest"]["data_sha256"]:
            repeated = {name for name, count in Counter(row.instance_id for row in run.rows).items() if count > 1}
            if shared := repeated & {row.instance_id for row in other.rows}:
                raise BadInput(
                    f"run '{run.run_id}' has several rows with the id '{min(shared)}', so the verdicts of run "
                    f"'{other.run_id}', which had another data file, cannot be matched to them. Select from one run."
                )


def _find_sources(runs: Sequence[Run], data_paths: Sequence[str]) -> list[tuple[str, Run]]:
    """Pair each run with the data file whose content is exactly what it ran on."""
    digests: dict[str, str] = {}

    def digest(path: str) -> str:
        if path not in digests:
            with open_rows(path) as rows:
                digests[path] = rows.sha256()
        return digests[path]

    sources = []
    for run in runs:
        if not run.rows:
            raise BadInput(f"run '{run.run_id}' never started, so it has no rows.")
        manifest = run.about["manifest"]
        own = [manifest["data_file"]] if manifest.get("data_file") and Path(manifest["data_file"]).is_file() else []
        source = next((path for path in (*data_paths, *own) if digest(path) == manifest["data_sha256"]), None)
        if not source:
            was = manifest.get("data_file") or "a list in Python"
            raise BadInput(
                f"the rows of run '{run.run_id}' were {was}, which is gone or has changed. Give an unchanged copy "
                "with --data-path."
            )
        sources.append((source, run))
    return sources
