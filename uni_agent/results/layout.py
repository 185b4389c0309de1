"""The names of the files in a log folder, which many runs share.

<run_id>.journal.jsonl, <run_id>.lock
<log_id>/              the latest attempt's files
<log_id>/attempts/<k>/ those of earlier attempts
"""

from __future__ import annotations

import hashlib
import os
import re
import time
from pathlib import Path

from uni_agent.errors import BadInput

TASK_LOG = "task.log"
FRAMEWORK_LOG = "framework.log"
TRAJECTORY = "trajectory.json"
CONVERSATION = "conversation.jsonl"
ANSWER = "answer.txt"
PATCH = "patch.diff"
TEST_OUTPUT = "test_output.txt"
GRADE = "grade.json"
RECORD = "record.json"
TOKENS = "tokens.json"
TOKEN_TEXTS = "token_texts.json"
ATTEMPTS = "attempts"
JOURNAL_SUFFIX = ".journal.jsonl"


def make_log_dir(log_dir: Path | None) -> None:
    try:
        if log_dir:
            log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"--log-dir {log_dir}: {error.strerror}. Give a folder that you can write.") from None


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def check_run_id(run_id: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,79}", run_id):
        raise BadInput(
            f"--run-id {run_id[:100]!r} cannot name a file. "
            "Use up to 80 letters, digits, '.', '_' and '-', and start with a letter or digit."
        )
    return run_id


def journal_path(log_dir: Path, run_id: str) -> Path:
    return log_dir / f"{check_run_id(run_id)}{JOURNAL_SUFFIX}"


def run_ids(log_dir: Path) -> list[str]:
    return sorted(path.name.removesuffix(JOURNAL_SUFFIX) for path in log_dir.glob(f"*{JOURNAL_SUFFIX}"))


def log_id(run_id: str, uid: str, rollout_index: int) -> str:
    """The name of a rollout's folder. It is a safe file name whatever the row's id is."""
    name = re.sub(r"[^A-Za-z0-9._-]", "_", uid)[:100]
    return f"{run_id}@{name if name == uid else f'{name}@{_digest(uid)}'}.{rollout_index}"


def run_label(log_dir: Path | None, run_id: str, salt: str = "") -> str:
    """The label of a run's sandboxes. The salt keeps it apart from another machine's run with the same id and path."""
    return f"{run_id[:50]}-{_digest(f'{log_dir and log_dir.resolve()}/{run_id}/{salt}')}"


def set_aside(folder: Path) -> None:
    """Move the previous attempt's files to `attempts/<k>/`."""
    try:
        names = [name for name in os.listdir(folder) if name not in (ATTEMPTS, FRAMEWORK_LOG)]
    except FileNotFoundError:
        return
    if names:
        (folder / ATTEMPTS).mkdir(exist_ok=True)
        earlier = folder / ATTEMPTS / str(len(os.listdir(folder / ATTEMPTS)) + 1)
        earlier.mkdir(exist_ok=True)
        for name in names:
            (folder / name).rename(earlier / name)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]
