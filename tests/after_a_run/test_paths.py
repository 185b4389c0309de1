"""Paths that users mistype: no output replaces an input or a journal, and each mistake is named."""

import json

import pytest

from tests.reading.journals import command, put, write_run
from tests.support.runs import command_row


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder and the home. It holds the run r, which graded theirs.jsonl on rows.jsonl."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "rows.jsonl").write_text(json.dumps(command_row("a")))
    (tmp_path / "theirs.jsonl").write_text('{"instance_id": "a", "model_patch": "theirs"}')
    (tmp_path / "copy.jsonl").write_text(json.dumps(command_row("b")))
    (tmp_path / "config.json").write_text('{"name": "command", "agent": {"name": "oracle"}}')
    (tmp_path / "link.jsonl").symlink_to("r.journal.jsonl")
    files = {"data_file": str(tmp_path / "rows.jsonl"), "predictions_file": str(tmp_path / "theirs.jsonl")}
    write_run(tmp_path, "r", {"a": "R"}, manifest=files)
    put(tmp_path, "r", "a", "patch.diff", b"ours")
    return tmp_path


@pytest.mark.parametrize(
    ("output", "said"),
    [
        ("rows.jsonl", "is the run's data file"),
        ("~/rows.jsonl", "is the run's data file"),
        ("r.journal.jsonl", "names a journal"),
        ("link.jsonl", "names a journal"),
        ("rows.jsonl/more/out.jsonl", "rows.jsonl is a file and not a folder"),
    ],
)
@pytest.mark.parametrize(
    "words",
    [
        "report --run-id r --predictions",
        "select --run-id r --output",
        "export --run-id r --format messages --output",
        "run --data-path rows.jsonl --task-config config.json --result-path",
    ],
)
def test_no_command_writes_over_the_rows_or_a_journal(folder, capsys, words, output, said):
    before = {path: path.read_bytes() for path in folder.glob("*.jsonl")}
    assert said in command(capsys, *words.split(), output, "--log-dir", folder, status=2).err
    assert {path: path.read_bytes() for path in folder.glob("*.jsonl")} == before


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("report --run-id r --predictions theirs.jsonl", "is the run's predictions file"),
        ("select --run-id r --data-path copy.jsonl --output copy.jsonl", "is the run's data file"),
        ("run --data-path ~nobody-here/rows.jsonl --task-config config.json", "there is no such file"),
        ("run --data-path rows.jsonl --task-config=", "the name of an input file is empty"),
    ],
)
def test_other_mistaken_paths_are_named(folder, capsys, words, said):
    assert said in command(capsys, *words.split(), "--log-dir", folder, status=2).err


def test_a_tilde_that_the_shell_left_means_the_home(folder, capsys):
    command(capsys, "report", "--log-dir", folder, "--run-id", "r", "--predictions=~/ours.jsonl")
    assert json.loads((folder / "ours.jsonl").read_text())["model_patch"] == "ours"
