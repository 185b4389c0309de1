"""The pages in docs/reference/ agree with the code."""

import dataclasses
import pkgutil
import runpy

from tests.support.parts import ROOT
from uni_agent.agents import base as agents
from uni_agent.results import layout
from uni_agent.results.record import Record, Stop
from uni_agent.sandbox import provider
from uni_agent.tools import toolbox

SCRIPT = runpy.run_path(str(ROOT / "scripts/write_reference.py"))


def test_the_generated_pages_are_current(monkeypatch, tmp_path):
    for name, value in {"COLUMNS": "30", "HOME": tmp_path, "UNI_AGENT_LOG_DIR": tmp_path, "TOOL_PARSER": "a"}.items():
        monkeypatch.setenv(name, str(value))
    for path, text in SCRIPT["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python scripts/write_reference.py`."


def test_each_built_in_class_with_keys_of_its_own_has_a_section():
    listed = {pkgutil.resolve_name(f"uni_agent.{path}") for _, path, _ in SCRIPT["CONFIG_SECTIONS"]}
    for path in [*agents.BUILTIN.values(), *provider.BUILTIN.values(), *toolbox.BUILTIN.values()]:
        config = pkgutil.resolve_name(path).Config
        described = {key for model in listed if issubclass(config, model) for key in model.model_fields}
        assert described == set(config.model_fields), path


def test_the_page_on_files_names_each_file_and_each_key_of_a_record():
    page = (ROOT / "docs/reference/files.md").read_text()
    files = [value for name, value in vars(layout).items() if name.isupper() and isinstance(value, str)]
    assert [name for name in files if name not in page] == []
    assert [key for key in [*(each.name for each in dataclasses.fields(Record)), *Stop] if f"`{key}`" not in page] == []
