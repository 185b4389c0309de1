"""The flags of run-verl, and what is refused before anything loads."""

import importlib.util
import subprocess
import sys

import pytest

from tests.support.runs import ENVIRONMENT
from tests.verl_mode.recipes import options_of, recipes
from uni_agent import BadInput
from uni_agent.framework import resources
from uni_agent.framework.options import check_installed
from uni_agent.framework.verl_config import context_length
from uni_agent.model import ModelConfig

NODE = {"GPU": 8, "CPU": 96}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in (*ENVIRONMENT.values(), "TOOL_PARSER"):
        monkeypatch.delenv(name, raising=False)


def options(flags=""):
    return options_of("--data-path", "d", "--task-config", "c", "--model", "m", *flags.split())


def installed(monkeypatch, **packages):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: packages[name] if name in packages else real(name))


def test_defaults_and_other_names(monkeypatch):
    given = options("--max-samples 3")
    assert (given.model_path, given.limit, given.engine, given.tool_parser) == ("m", 3, "vllm", None)
    assert (given.tensor_parallel_size, given.gpus, given.gpu_memory_utilization) == (4, 8, 0.9)
    monkeypatch.setenv("TOOL_PARSER", "hermes")
    monkeypatch.setenv("MODEL", "other")
    assert (options().tool_parser, options().model_path) == ("hermes", "m")
    assert options_of("--data-path", "d", "--task-config", "c").model_path == "other"
    assert options("--tp 16 --nnodes 4").gpus == 32
    assert not options("--engine cpu --n-gpus-per-node 1").on_gpus


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--tp 3", "3 does not divide"),
        ("--tp 16", "16 does not divide"),
        ("--tp 6 --nnodes 3", "6 does not divide"),
        ("--n-gpus-per-node 2", "4 does not divide"),
        ("--tp 0", "--tensor-parallel-size"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization"),
        ("--tool-parser qwen3coder", "Did you mean 'qwen3_coder'"),
        ("--engine sglan", "Did you mean 'sglang'"),
        ("--engine cpu --enable-rollout-routing-replay", "no expert routing"),
    ],
)
def test_bad_flags(flags, said):
    with pytest.raises(BadInput, match=said):
        check_installed(options(flags))


def test_a_missing_extra_is_named(monkeypatch):
    installed(monkeypatch, transfer_queue=None)
    with pytest.raises(BadInput, match=r"transfer_queue.*uni-agent\[verl\]"):
        check_installed(options())


def test_the_checks_load_neither_verl_nor_ray():
    code = "import sys, uni_agent.framework.job; print({'ray', 'verl', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("flags", "nodes", "said"),
    [
        ("--nnodes 2", [NODE], "needs 16 GPUs"),
        ("", [NODE | {"GPU": 2}] * 4, "needs 8 GPUs, 4 to a node"),
        ("", [NODE | {"CPU": 16}, {"CPU": 64}], "2 of Ray's CPUs for each GPU"),
        ("", [NODE | {"CPU": 17}], "need 18 of Ray's CPUs"),
        ("--engine cpu", [{"CPU": 1}], "need 2 of Ray's CPUs"),
        ("--engine sglang", [NODE], "needs that package"),
    ],
)
def test_a_cluster_with_no_room(monkeypatch, flags, nodes, said):
    installed(monkeypatch, vllm=True, sglang=None)
    with pytest.raises(BadInput, match=said):
        resources.check_room(options(flags), nodes)


@pytest.mark.parametrize(
    ("flags", "nodes", "units"),
    [("--nnodes 8", [NODE] * 8, 16), ("", [NODE | {"CPU": 18}], 1), ("--engine cpu", [{"CPU": 2}], 1)],
)
def test_storage_units_fit_the_cluster(monkeypatch, flags, nodes, units):
    installed(monkeypatch, vllm=True)
    resources.check_room(options(flags), nodes)
    assert resources.storage_units(options(flags), nodes) == units


def test_the_context_is_the_task_configs_within_the_checkpoints():
    short, long = ModelConfig(max_total_tokens=1000), ModelConfig(max_total_tokens=9000)
    assert context_length(options(), [short, long], 10_000) == 9000
    assert context_length(options(), [long], 8192) == context_length(options(), [ModelConfig()], 8192) == 8192
    assert context_length(options("--max-model-len 500"), [long], 8192) == 500


def test_the_recipes_hold_their_published_settings():
    found = []
    for recipe in recipes():
        turns = getattr(recipe.agent, "max_turns", None) or recipe.agent.max_steps
        sampling = recipe.model.temperature, recipe.model.top_p
        found.append((recipe.agent.name, recipe.options.model_path, turns, *sampling, recipe.options.concurrency))
    assert found == [
        ("react", "Qwen/Qwen3-Coder-30B-A3B-Instruct", 100, 0.8, 0.9, 512),
        ("react", "Qwen/Qwen3.6-35B-A3B", 200, 1.0, 0.95, 512),
        ("claude_code", "Qwen/Qwen3.6-35B-A3B", 200, 1.0, 0.95, 128),
    ]
