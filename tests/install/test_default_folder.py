"""The log folder of a command that names none."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.parts import UNI_AGENT
from tests.support.runs import Workspace
from uni_agent.cli.main import main
from uni_agent.errors import BadInput
from uni_agent.results.default_folder import check_not_left_behind, default_log_dir

pytestmark = pytest.mark.slow

ALICE, BOB = 61001, 61002
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two other users")


@pytest.fixture
def machine(monkeypatch, tmp_path):  # pytest must choose its own folder before TMPDIR changes
    """A folder that all users can enter, with a temporary folder and a home folder in it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        root = Path(name)
        for folder, mode in ((root, 0o755), (root / "tmp", 0o1777), (root / "home", 0o755)):
            folder.mkdir(exist_ok=True)
            folder.chmod(mode)
        for variable in ("UNI_AGENT_LOG_DIR", "XDG_STATE_HOME"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HOME", str(root / "home"))
        monkeypatch.setenv("TMPDIR", str(root / "tmp"))
        monkeypatch.setattr(tempfile, "tempdir", None)
        yield root


def as_user(uid, action):
    os.seteuid(uid)
    try:
        return action()
    finally:
        os.seteuid(0)


def run(space, *flags):
    words = [*UNI_AGENT, "run", "--data-path", space.data, "--task-config", space.config, "--run-id", "r", *flags]
    return subprocess.run(words, env=space.env, capture_output=True, text=True)


def test_a_run_is_private_and_the_other_commands_find_it(machine, tmp_path, capsys):
    assert run(Workspace(tmp_path, config={"name": "command", "agent": {"name": "oracle"}})).returncode == 0
    folder = machine / "home/.local/state/uni-agent/logs"
    assert (folder / "r.journal.jsonl").exists()
    assert folder.stat().st_mode & 0o777 == 0o700
    assert main(["report", "--run-id", "r"]) == 0
    assert "100.0%" in capsys.readouterr().out


def test_a_run_in_the_former_folder_is_not_started_again(machine, tmp_path, capsys):
    space = Workspace(tmp_path, config={"name": "command", "agent": {"name": "oracle"}})
    assert run(space, "--log-dir", machine / "tmp/uni_agent_logs").returncode == 0
    refused = run(space)
    assert refused.returncode == 2
    for command in ("report", "view", "regrade"):
        assert main([command, "--run-id", "r"]) == 2
        assert capsys.readouterr().err == refused.stderr
    subprocess.run(re.search("`(mv .*?)`", refused.stderr)[1], shell=True, check=True)
    assert "resumed, 0 of 1 rollouts left" in run(space).stderr


def test_the_environment_moves_it_and_a_folder_that_was_opened_is_closed(machine, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(machine / "state"))
    folder = machine / "state/uni-agent/logs"
    folder.mkdir(parents=True)
    folder.chmod(0o755)
    assert default_log_dir() == str(folder)
    assert folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setenv("UNI_AGENT_LOG_DIR", "")
    assert default_log_dir() == ""


@as_root
def test_two_users_with_no_home_of_their_own_each_get_a_folder(machine):
    folders = {uid: as_user(uid, default_log_dir) for uid in (ALICE, BOB)}
    assert [os.stat(folder).st_uid for folder in folders.values()] == [ALICE, BOB]
    with pytest.raises(PermissionError):
        as_user(BOB, lambda: os.listdir(folders[ALICE]))


@as_root
@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.symlink_to(path.with_name("bobs"))])
def test_a_folder_or_link_that_another_user_made_is_refused(machine, make):
    as_user(BOB, (machine / "tmp/bobs").mkdir)
    as_user(ALICE, lambda: make(machine / f"tmp/uni-agent-state-{BOB}"))
    with pytest.raises(BadInput, match=r"belongs to another user\. Give --log-dir"):
        as_user(BOB, default_log_dir)


@as_root
def test_only_ones_own_run_in_the_former_folder_counts(machine):
    as_user(ALICE, (machine / "tmp/uni_agent_logs").mkdir)
    as_user(ALICE, (machine / "tmp/uni_agent_logs/r.journal.jsonl").touch)
    as_user(BOB, lambda: check_not_left_behind(Path(default_log_dir()), "r"))
    with pytest.raises(BadInput, match="former default log folder"):
        as_user(ALICE, lambda: check_not_left_behind(Path(default_log_dir()), "r"))
