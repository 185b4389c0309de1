"""The examples in the docs run as they are written."""

import argparse
import importlib
import re
import shlex

import pytest

from tests.support.parts import ROOT
from tests.support.runs import Workspace, command_row, replay
from uni_agent.scripted import Call, ScriptedModel, Turn

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def extended(tmp_path):
    (tmp_path / "mine.py").write_text("\n".join(blocks("extending.md", "python")))
    row = command_row("sum", task={"name": "mine:SumTask"}, numbers=[1, 2, 4])
    return Workspace(tmp_path, [row], env={"PYTHONPATH": str(tmp_path)})


def test_a_task_an_agent_and_a_provider_of_ones_own(extended):
    extended.config.write_text(blocks("extending.md", "yaml")[0])
    with ScriptedModel(replay(Turn(content="nice; echo 7 >sum"))) as model:
        done = extended.run(model=model)
    assert done.outcomes == ["resolved"]
    assert int(done.trajectory()["steps"][1]["observation"]["results"][0]["content"]) >= 5


def test_a_tool_of_ones_own(extended):
    extended.config.write_text(blocks("extending.md", "yaml")[1])
    with ScriptedModel(replay(Turn(calls=[Call(name="count_lines", arguments={"path": "numbers"})]))) as model:
        done = extended.run(model=model)
    assert done.outcomes == ["wrong_answer"]
    assert done.trajectory()["steps"][1]["observation"]["results"][0]["content"] == "3\n"


def test_an_entry_point_gives_a_short_name(extended):
    package = extended.folder / "mine-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[uni_agent.tasks]\nsum = mine:SumTask\n")
    extended.write([command_row("a", task={"name": "sum"}, numbers=[1])], {"name": "sum", "agent": {"name": "oracle"}})
    assert extended.run().outcomes == ["resolved"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], name


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def test_each_command_has_the_flags_and_example_files_that_the_pages_give_it():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"^ *uni-agent ([a-z-]+)([^&\n]*)", text, re.MULTILINE)
    assert len(commands) > 20
    for name, words in commands:
        parser = argparse.ArgumentParser(prog=name, allow_abbrev=False)
        importlib.import_module(f"uni_agent.cli.{name.replace('-', '_')}").add_arguments(parser)
        assert parser.parse_known_args(shlex.split(words.removesuffix(" ..."), comments=True))[1] == [], words
    assert [path for path in re.findall(r"\bexamples/[\w/.]*\w", text) if not (ROOT / path).exists()] == []
