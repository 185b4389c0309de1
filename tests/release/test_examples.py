"""Programs that follow the last release's docs run on today's code. `examples/` holds the blocks of those docs."""

import ast
import importlib
import json
import shutil

import aiohttp
import pytest

from tests.release.scenario import STORED, Shell
from tests.support.engine import ScriptedEngine, assert_exact
from tests.support.parts import ROOT, program
from tests.support.qwen import IM_END, checkpoint, load_tokenizer
from uni_agent.scripted import ScriptedModel, Turn

pytestmark = pytest.mark.slow

NAMES = {
    "": "run BadInput",
    ".errors": "Fault Kind Wrecked POLICY",
    ".tasks": "Task TaskMetadata Grade",
    ".tools": "Tool ToolConfig ToolError Arguments Observation",
    ".agents": "Agent AgentConfig Stop",
    ".results.record": "Stop",
    ".agents.cli": "CliAgent CliConfig Job Launch Transcript Kit Platform npm_kit",
    ".sandbox": "Provider ProviderConfig load_provider FileError Stream SandboxSpec",
    ".sandbox.conformance": "CHECKS",
    ".gateway": "Gateway Admin Settings SessionOptions validate Engine Generation Output Overflow EngineError",
    ".gateway.parsers": "Call",
    ".scripted": "ScriptedModel Turn Request",
    ".cli.main": "main",
}
PROGRAMS = ["", ".sandbox.conformance", ".tasks.harbor.preprocess", ".tasks.swe_bench.preprocess"]
ENTRY_POINTS = """
[uni_agent.tasks]
sum = mine:SumTask
[uni_agent.agents]
one_shot = mine:OneShot
[uni_agent.providers]
polite = mine:Polite
[uni_agent.tools]
count_lines = mine:CountLines
"""


def example(name):
    return (STORED / f"examples/{name}.txt").read_text()


def row(family, **metadata):
    task = {"name": family, "metadata": {"instance_id": "a", **metadata}}
    return {"prompt": [{"role": "user", "content": "Do it."}], "extra_info": {"tools_kwargs": {"task": task}}}


def install_entry_points(folder, text):
    package = folder / "mine-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(text)


@pytest.fixture
def shell(tmp_path):
    program("bwrap")
    (tmp_path / "mine.py").write_text("\n".join(example(f"extending-python-{number}") for number in range(1, 5)))
    return Shell(tmp_path, ROOT)


def run(shell, row, config, first_turn):
    """The outcome of one rollout, and what its first step observed."""
    (shell.folder / "rows.jsonl").write_text(json.dumps(row))
    (shell.folder / "config.yaml").write_text(config)
    flags = ["--data-path", "rows.jsonl", "--task-config", "config.yaml", "--result-path", "result.json"]
    with ScriptedModel(lambda request: Turn(content="Done.") if request.turn else first_turn) as model:
        shell.uni_agent("run", *flags, "--base-url", model.base_url, "--model", "scripted")
    (rollout,) = shell.read("result.json")["rollouts"]
    steps = shell.read(f"logs/{rollout['log_id']}/trajectory.json")["steps"]
    return rollout["outcome"], next(step for step in steps if "observation" in step)["observation"]["results"][0]


@pytest.mark.parametrize("module", NAMES)
def test_documented_names_import(module):
    found = importlib.import_module(f"uni_agent{module}")
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


def test_the_names_in_verl_configs_import(shell):
    code = "from uni_agent.framework.entry import AgentFrameworkRolloutAdapter as adapter\n"
    code += "from uni_agent.framework.task_runner import run_task\nprint(callable(adapter.create), callable(run_task))"
    assert shell.python("-c", code).endswith("True True\n")


@pytest.mark.parametrize("module", PROGRAMS)
def test_documented_modules_run_as_programs(shell, module):
    assert "usage" in shell.python("-m", f"uni_agent{module}", "--help").lower()


def test_a_task_an_agent_and_a_provider(shell):
    script = Turn(content="nice; echo 7 >sum")
    outcome, seen = run(shell, row("mine:SumTask", numbers=[1, 2, 4]), example("extending-yaml-1"), script)
    assert outcome == "resolved" and int(seen["content"]) >= 5


def test_a_tool(shell):
    call = Turn(calls=[{"name": "count_lines", "arguments": {"path": "numbers"}}])
    outcome, seen = run(shell, row("mine:SumTask", numbers=[1, 2, 4]), example("extending-yaml-2"), call)
    assert (outcome, seen["content"]) == ("wrong_answer", "3\n")


@pytest.mark.parametrize("agent", ["{name: one_shot}", "{tools: [{name: count_lines}]}"])
def test_entry_points_give_short_names(shell, agent):
    install_entry_points(shell.folder, ENTRY_POINTS)
    turn = Turn(content="grep -c '' numbers", calls=[{"name": "count_lines", "arguments": {"path": "numbers"}}])
    config = f"name: sum\nsandbox: {{provider: polite}}\nagent: {agent}"
    assert run(shell, row("sum", numbers=[1, 2]), config, turn)[1]["content"] == "2\n"


def test_an_agent_cli(shell):
    (shell.folder / "my_module.py").write_text(example("agents-python-1"))
    executable = shutil.copy(ROOT / "tests/cli_agents/acme", shell.folder)
    config = f"name: command\nagent: {{name: 'my_module:Acme', executable: {executable}}}"
    outcome, seen = run(shell, row("command", verify="test -e done"), config, Turn(shell="touch done; pwd"))
    assert (outcome, seen["content"]) == ("resolved", "/testbed")


def test_run_from_python(shell):
    import pyarrow.parquet

    rows = [row("command", verify="test -e done", solution="touch done")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), shell.folder / "rows.parquet")
    (shell.folder / "config.yaml").write_text("name: command")
    ending = "print(result['counts']['resolved'], result['resolve_rate'])"
    assert shell.python("-c", example("running-python-1") + ending).endswith("4 1.0\n")


def test_the_scripted_model(shell):
    ask = """
    import json, urllib.request
    body = json.dumps({"messages": [{"role": "user", "content": "Hello."}]}).encode()
    print(json.load(urllib.request.urlopen(model.base_url + "/chat/completions", body))["choices"][0]["message"])
    """
    out = shell.python("-c", example("tasks-python-1") + ask)
    assert out.startswith("http://") and "Turn 0." in out


async def ask(grant):
    body = {"messages": [{"role": "user", "content": "Hello."}]}
    body["tools"] = [{"type": "function", "function": {"name": "bash"}}]
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {grant.api_key}"}) as client:
        answer = await client.post(f"{grant.base_url}/chat/completions", json=body, raise_for_status=True)
        return (await answer.json())["choices"][0]["message"]


async def run_gateway_example(replacements, **names):
    """Run the example with a checkpoint and an engine that exist here, and return its variables."""
    source = example("gateway-python-2")
    replacements = {"Qwen/Qwen3-8B": str(checkpoint("qwen3")), "...": "message = await ask(grant)", **replacements}
    for old, new in replacements.items():
        assert old in source
        source = source.replace(old, new)
    names["ask"] = ask
    await eval(compile(source, "gateway.md", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    return names


@pytest.mark.parametrize("parser", ["hermes", "brackets:Brackets", "brackets"])
async def test_the_gateway_from_python_and_a_tool_parser(parser, tmp_path, monkeypatch):
    (tmp_path / "brackets.py").write_text(example("gateway-python-1"))
    install_entry_points(tmp_path, "[uni_agent.parsers]\nbrackets = brackets:Brackets\n")
    monkeypatch.syspath_prepend(tmp_path)
    hermes = '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>'
    async with ScriptedEngine([hermes if parser == "hermes" else "[[ls]]"]) as engine:
        names = await run_gateway_example({"http://gpu1:8000": engine.url, "hermes": parser})
    (call,) = names["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("bash", {"command": "ls"})
    assert_exact(*names["trajectories"], engine.records)
    assert engine.records[0].params["temperature"] == 0.8


ENGINE = """
from uni_agent.gateway import Engine, Output

class Fixed(Engine):
    async def generate(self, generation):
        assert generation.session and generation.prompt.tolist() and generation.max_tokens > 0
        assert generation.sampling["temperature"] == 0.8 and IDS[-1] in generation.stop_ids
        yield Output(IDS, [-0.5] * len(IDS), "stop")
"""


@pytest.mark.parametrize("given_as", ["an object", "an entry point"])
async def test_an_engine(given_as, tmp_path, monkeypatch):
    ids = [*load_tokenizer().encode("Hello there.").ids, IM_END]
    (tmp_path / "fixed_engine.py").write_text(f"IDS = {ids}\n{ENGINE}")
    install_entry_points(tmp_path, "[uni_agent.engines]\nfixed = fixed_engine:Fixed\n")
    monkeypatch.syspath_prepend(tmp_path)
    replacements = {'engine_urls=["http://gpu1:8000"]': 'engine="fixed"'}
    if given_as == "an object":
        replacements["Gateway(settings)"] = "Gateway(settings, engine)"
    names = await run_gateway_example(replacements, engine=importlib.import_module("fixed_engine").Fixed())
    assert (names["message"]["content"], names["trajectories"][0]["response_ids"]) == ("Hello there.", ids)
