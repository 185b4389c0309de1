"""The built wheel, outside the checkout, with the newest and with the oldest dependencies that it allows."""

import asyncio
import json
import os
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.engine import ScriptedEngine, assert_exact, by_turn
from tests.support.parts import LOOPBACK_ONLY, ROOT
from tests.support.qwen import call_text, checkpoint
from tests.support.runs import Workspace, command_row
from tests.support.wheel import PROJECT, wheel_env

pytestmark = pytest.mark.slow


@pytest.fixture(params=["highest", "lowest"])
def installed(request):
    return wheel_env(request.param)


def output(space, *words):
    done = subprocess.run(list(map(str, words)), cwd=space.folder, env=space.env, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def result(space):
    return json.loads(space.result.read_text())["rollouts"]


def versions(installed, names):
    script = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"
    found = subprocess.check_output([installed / "python", "-c", script, *names], text=True, cwd=os.sep)
    return dict(zip(names, map(Version, found.split()), strict=True))


def test_the_checkout_does_not_shadow_the_wheel(installed):
    words = [installed / "python", "-c", "import uni_agent.errors as e; print(e.__file__)"]
    found = subprocess.check_output(words, cwd=ROOT, env={**os.environ, "PYTHONPATH": str(ROOT)}, text=True)
    assert found.startswith(str(installed.parent))


def test_the_lowest_environment_has_each_lower_bound():
    """Otherwise that bound is untested. Raise it to the version that the other dependencies force."""
    bounds = {
        requirement.name: Version(bound.version)
        for requirement in map(Requirement, PROJECT["dependencies"])
        for bound in requirement.specifier
        if bound.operator in (">=", "==") and (not requirement.marker or requirement.marker.evaluate())
    }
    assert versions(wheel_env("lowest"), list(bounds)) == bounds


def test_init_and_the_demo(installed, tmp_path):
    space, command = Workspace(tmp_path), installed / "uni-agent"
    output(space, command, "init", "configs")
    for shipped in (ROOT / "examples/quickstart/inference").iterdir():
        assert (tmp_path / "configs" / shipped.name).read_bytes() == shipped.read_bytes()
    output(space, command, "demo", "--log-dir", "logs", "--run-id", "r", "--result-path", space.result)
    assert [each["outcome"] for each in result(space)] == ["resolved", "resolved", "wrong_answer"]
    assert "66.7%" in output(space, command, "report", "--log-dir", "logs", "--run-id", "r")


def test_init_writes_the_examples_of_the_repository(installed, tmp_path):
    def files(folder):
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder): (path.read_bytes(), os.access(path, os.X_OK)) for path in paths}

    output(Workspace(tmp_path), installed / "uni-agent", "init", "--examples")
    kept = {path: file for path, file in files(ROOT / "examples").items() if "__pycache__" not in path.parts}
    assert files(tmp_path / "examples") == kept


def test_every_module_imports_unless_it_needs_an_extra(installed, tmp_path):
    script = """
import importlib, pathlib, uni_agent
package = pathlib.Path(uni_agent.__file__).parent
for path in package.rglob("*.py"):
    if path.stem != "__main__" and path.with_name("__init__.py").exists():
        parts = path.relative_to(package.parent).with_suffix("").parts
        try:
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
        except ModuleNotFoundError as error:
            print(error.name.partition(".")[0])
"""
    from_extras = {"verl", "transfer_queue", "torch", "transformers", "tensordict", "omegaconf", "hydra", "numpy"}
    from_extras |= {
        "fastapi",
        "modal",
        "volcenginesdkcore",
        "volcenginesdkvefaas",
        "minisweagent",
    }  # the last: in a sandbox
    assert set(output(Workspace(tmp_path), installed / "python", "-c", script).split()) <= from_extras


async def test_a_rollout_through_the_gateway_from_parquet(installed, tmp_path):
    space = Workspace(tmp_path)
    space.data = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([command_row("a")]), space.data)
    replies = [
        "Voilà 🧬. " + call_text("qwen3_coder", "shell", command="touch done"),
        call_text("qwen3_coder", "submit"),
    ]
    async with ScriptedEngine(by_turn(replies)) as engine:
        flags = [*space.flags(), "--model-path", checkpoint(), "--engine-url", engine.url]
        await asyncio.to_thread(output, space, installed / "uni-agent", "run", *flags)
    (rollout,) = result(space)
    (trajectory,) = json.loads((space.log_dir / rollout["log_id"] / "tokens.json").read_text())["trajectories"]
    assert rollout["outcome"] == "resolved"
    assert_exact(trajectory, engine.records)


def test_a_rollout_on_a_ray_worker(installed, tmp_path):
    space = Workspace(tmp_path, config={"name": "command", "agent": {"name": "oracle"}}, env={"RAY_ADDRESS": "local"})
    output(space, *LOOPBACK_ONLY, installed / "uni-agent", "run", *space.flags(), "--workers", 1)
    assert [each["outcome"] for each in result(space)] == ["resolved"]


def write_sentencepiece_checkpoint(folder):
    """Llama 2's kind of tokenizer, with what Qwen's lacks: byte fallback, truncation, padding and a late token."""
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the<>", "th", "the", "▁the"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False) | {"special": True}
    space, mark = {"String": " "}, {"String": "▁"}
    normalizers = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": space, "content": "▁"}]
    decoders = [{"type": "Replace", "pattern": mark, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    padding = {"strategy": {"Fixed": 50}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<s>"}
    vocab = {token: number for number, token in enumerate(tokens)}
    tokenizer = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "padding": padding,
        "added_tokens": [{"id": at, "content": tokens[at], "normalized": bool(at), **flags} for at in (0, 1)],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": ["t h", "th e", "▁ the"]},
    }
    config = {"chat_template": "unused", "added_tokens_decoder": {len(tokens): {"content": "<late>", **flags}}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_every_version_of_tokenizers_gives_the_same_tokens(tmp_path):
    ends = [wheel_env("lowest"), wheel_env("highest")]
    assert [versions(each, ["tokenizers"])["tokenizers"].major for each in ends] == [0, 1]
    words = [ROOT / "tests/install/tokens.py", checkpoint(), write_sentencepiece_checkpoint(tmp_path)]
    pythons = [sys.executable, *(each / "python" for each in ends)]
    locked, *others = (json.loads(output(Workspace(tmp_path), python, *words)) for python in pythons)
    for other in others:
        for expected, found in zip(locked, other, strict=True):
            assert found["control"] == expected["control"]
            for kind in ("encoded", "shielded", "decoded"):
                assert [pair for pair in zip(expected[kind], found[kind], strict=True) if pair[0] != pair[1]][:1] == []
    for each in locked:
        control = set(each["control"].values())
        assert control & set(each["encoded"][-1]) and not control & set(each["shielded"][-1])
    assert "<late>" in locked[1]["control"] and locked[1]["encoded"][-1][50:]
