"""An agent's finished work in a rollout's folder, which can be graded without running the agent again."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import orjson

from uni_agent.results import layout
from uni_agent.results.conversation import read_answer
from uni_agent.results.record import Outcome, Record


@dataclass(frozen=True)
class SavedWork:
    record: Record
    patch: bytes
    answer: str = ""

    @classmethod
    def read(cls, folder: Path, record: Record) -> SavedWork:
        """Raises OSError if the folder has no patch."""
        return cls(record, (folder / layout.PATCH).read_bytes(), read_answer(folder))


def awaiting_grade(folder: Path | None) -> SavedWork | None:
    """The work of an attempt that was cut off while it was graded. Its record.json then still says `pending`."""
    if not folder:
        return None
    try:
        record = Record.from_json(orjson.loads((folder / layout.RECORD).read_bytes()))
        return SavedWork.read(folder, record) if record.outcome is Outcome.PENDING else None
    except (OSError, ValueError, TypeError):
        return None
