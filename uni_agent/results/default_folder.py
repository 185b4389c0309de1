"""The log folder of a command that names none. Only its own user can read it."""

from __future__ import annotations

import os
import shlex
import stat
import tempfile
from pathlib import Path

from uni_agent.errors import BadInput
from uni_agent.results import layout


def default_log_dir() -> str:
    """`UNI_AGENT_LOG_DIR` if it is set. Otherwise this user's private folder, which is created if it is missing."""
    if (named := os.environ.get("UNI_AGENT_LOG_DIR")) is not None:
        return named
    folder = _private_folder()
    advice = "Give --log-dir, or set UNI_AGENT_LOG_DIR."
    try:
        for level in (folder.parent, folder):
            if not os.path.lexists(level):
                level.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_ours(level):
                raise BadInput(f"the default log folder is not private: {level} belongs to another user. {advice}")
            if stat.S_IMODE(level.stat().st_mode) & 0o077:
                level.chmod(0o700)
    except OSError as error:
        raise BadInput(f"cannot create the default log folder {folder}: {error.strerror}. {advice}") from None
    return str(folder)


def check_not_left_behind(log_dir: Path | None, run_id: str | None) -> None:
    """Refuse a run id that the default folder lacks and the former default folder has, so that it is not run again."""
    if run_id is None or log_dir != _private_folder() or os.path.exists(layout.journal_path(log_dir, run_id)):
        return
    former = Path(tempfile.gettempdir(), "uni_agent_logs")
    if _is_ours(layout.journal_path(former, run_id)):
        old, new = shlex.quote(str(former)), shlex.quote(str(log_dir))
        raise BadInput(
            f"run '{run_id}' is in {former}, the former default log folder, which other users can read. "
            f"Move it with `mv {old}/{run_id}.journal.jsonl {old}/{run_id}@* {new}/` and repeat this command, "
            f"or add `--log-dir {old}` to use it there. For a new run, choose another --run-id."
        )


def _private_folder() -> Path:
    """In the user's state folder. A user with no home of their own, as in many containers, gets a temporary one."""
    state, home = os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~")
    if os.path.isabs(state):
        return Path(state, "uni-agent", "logs")
    if _is_ours(Path(home).resolve()) and os.access(home, os.W_OK):
        return Path(home, ".local", "state", "uni-agent", "logs").absolute()
    return Path(tempfile.gettempdir(), f"uni-agent-state-{os.geteuid()}", "logs")


def _is_ours(path: Path) -> bool:
    """For a symbolic link, both the link and its target must be this user's."""
    try:
        return path.lstat().st_uid == path.stat().st_uid == os.geteuid()
    except OSError:
        return False
