"""`uni-agent init`."""

import pytest

from tests.support.parts import ROOT
from uni_agent.cli.main import main


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("words", [[], ["."], ["new/my configs/"], ["~/né"]])
def test_it_writes_the_quickstart_files(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["init", *words]) == 0
    assert contents(tmp_path / "".join(words).removeprefix("~/")) == contents(ROOT / "examples/quickstart/inference")


def test_it_overwrites_nothing_and_adds_what_is_missing(tmp_path, capsys):
    (tmp_path / "task_config_react.yaml").write_text("mine")
    (tmp_path / "runtime_env.yaml").symlink_to("nowhere")
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "task_config_react.yaml").read_text() == "mine"
    assert not (tmp_path / "nowhere").exists()
    assert (tmp_path / "task_config_codex.yaml").exists()
    assert capsys.readouterr().out.count("Kept ") == 2


@pytest.mark.parametrize("name", ["file", "file/below", "x" * 300])
def test_a_path_that_cannot_be_a_folder_is_named(tmp_path, capsys, name):
    (tmp_path / "file").touch()
    assert main(["init", str(tmp_path / name)]) == 2
    assert str(tmp_path / name) in capsys.readouterr().err
