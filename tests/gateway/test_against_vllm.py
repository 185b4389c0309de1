"""Each parser against vLLM's own, on generated calls. Ours gets each reply split at every place, and by character."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.gateway.families import FAMILIES, TOOLS, parser_of, plain, stand_in, template_names
from tests.gateway.test_parsers import read
from tests.support.cluster import Network
from tests.support.servers import SOURCES, server_python

pytestmark = pytest.mark.slow
AWKWARD = ["ls", " ", "\n", "\t", '"', "'", "\\", "{", "}", "[", "]", "(", ")", ",", ":", ";", "=", "<", ">", "&amp;"]
texts = st.lists(st.sampled_from([*AWKWARD, "é", "🌍", "123", "true", "<b>", "`"]), max_size=8).map("".join)
scalars = texts | st.integers(-(10**6), 10**6) | st.booleans() | st.sampled_from([0.5, -1.25, None])
keys = st.sampled_from(["a", "name", "b_2"])
nested = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=3)
optional = {"n": st.integers(-99, 10**9), "on": st.booleans(), "items": st.lists(texts, max_size=2)}
arguments = st.fixed_dictionaries({"cmd": texts}, optional=optional | {"more": st.dictionaries(keys, nested)})


def generated_replies():
    made = []

    @settings(max_examples=30, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    @given(st.lists(st.tuples(st.just("run"), arguments), min_size=1, max_size=2))
    def collect(calls):
        made.append(calls)

    collect()
    return made


def with_texts(given):
    """MiniMax M3's elements have no type but the schema's, and the schema gives none to what `more` holds."""

    def texts_in(value):
        if isinstance(value, dict) and value:
            return {key: texts_in(each) for key, each in value.items()}
        return plain(value)

    return given | ({"more": texts_in(given["more"])} if given.get("more") else {})


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """For each parser: the calls, their text, and what vLLM read. It runs once, where nothing can be downloaded."""
    folder, replies, python = tmp_path_factory.mktemp("vllm"), generated_replies(), server_python("vllm")
    calls = {name: [each[: 1 + family.several] for each in replies] for name, family in FAMILIES.items()}
    calls["minimax_m3"] = [[(name, with_texts(given)) for name, given in each] for each in replies]
    templates = {parser_of(name): name for name in template_names()} | {"mistral": "mistral_large_4_v2"}
    cases = {
        name: (str(stand_in(folder / name, templates[name])), [family.calls(*each) for each in calls[name]])
        for name, family in FAMILIES.items()
    }
    (folder / "cases.json").write_text(json.dumps({"cases": cases, "tools": TOOLS}))
    command = [python, Path(__file__).with_name("vllm_parsers.py"), folder / "cases.json", folder / "found.json"]
    with contextlib.closing(Network()) as network, network.entered():
        env = os.environ | {"PYTHONPATH": str(SOURCES), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads((folder / "found.json").read_text())
    return {name: list(zip(calls[name], cases[name][1], found[name], strict=True)) for name in FAMILIES}


def as_text(value):
    """vLLM's Gemma parser turns a number or a word into a string wherever the schema gives it no type."""
    if isinstance(value, dict):
        return {key: as_text(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_text, value))
    return value if isinstance(value, str) else json.dumps(value)


@pytest.mark.parametrize("parser", FAMILIES)
def test_we_read_the_calls_that_vllm_does(compared, parser):
    for calls, text, theirs in compared[parser]:
        ours = read(text, parser=parser, tools=TOOLS)
        assert ours == calls
        theirs = [(name, json.loads(written)) for name, written in theirs]
        assert as_text(ours) == as_text(theirs) if parser == "gemma4" else ours == theirs, text
        splits = [list(text), *((text[:at], text[at:]) for at in range(len(text)))]
        assert all(read(*chunks, parser=parser, tools=TOOLS) == ours for chunks in splits)
