"""`--set` wins over a row, and a row that overrides the config is reported."""

import pytest

from tests.support.parts import UNI_AGENT
from tests.support.runs import Workspace, command_row
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile


def resolver(*overrides, **entry):
    config = TaskConfigFile.of({"name": "command", **entry}, "config.yaml", overrides)
    return Resolver(config, RunEndpoint("http://run/v1"))


def resolve(resolver, **task):
    return resolver.resolve(command_row("a", task=task), "row 1")


def test_set_wins_over_a_row_and_leaves_its_other_values(caplog):
    overrides = ["sandbox.network=false", "grading=strict", "agent.model={top_p: 0.5}", "eval_timeout=null"]
    agent = {"max_steps": 7, "model": {"top_p": 0.1, "temperature": 0.2}}
    row = {"sandbox": {"network": True, "image": "own"}, "grading": "official", "agent": agent, "eval_timeout": 5}
    config = resolve(resolver(*overrides), **row)
    assert (config.sandbox.network, config.sandbox.image, config.agent.max_steps) == (False, "own", 7)
    assert (config.options.grading, config.options.eval_timeout) == ("strict", 1800)
    assert config.agent.model.sampling() == {"temperature": 0.2, "top_p": 0.5}
    assert not caplog.messages


@pytest.mark.parametrize("row", [{"agent": {"name": "oracle"}}, {"run_gold_patch": True}])
def test_set_chooses_the_agent(row):
    assert resolve(resolver("agent.name=nop"), **row).agent.name == "nop"


def test_an_index_in_set_keeps_the_configs_list():
    chosen = resolver("agent.tools.0.command_timeout=9", agent={"tools": [{"name": "stateful_shell"}]})
    (tool,) = resolve(chosen, agent={"tools": [{"name": "submit"}]}).agent.tools
    assert (tool.name, tool.command_timeout) == ("stateful_shell", 9)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"sandbox": {"network": True}}, "sandbox.network (True)"),
        ({"sandbox": {"grading_network": True}}, "sandbox.grading_network (True)"),
        ({"grading": "official"}, "grading ('official')"),
        ({"agent": {"name": "nop"}}, "agent.name ('nop')"),
        ({"run_gold_patch": True}, "run_gold_patch (True)"),
        ({"agent": {"max_steps": 9, "model": {"api_key": "secret"}}}, "agent.max_steps, agent.model.api_key of"),
    ],
)
def test_rows_that_override_the_config_are_reported_once(caplog, row, said):
    shared = resolver(agent={"max_steps": 3, "model": {"api_key": "ours"}})
    resolve(shared, sandbox={"network": False}, grading="strict", agent={"max_steps": 3, "run_timeout": 5})
    assert not caplog.records
    for _ in range(3):
        resolve(shared, **row)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("uni_agent", "WARNING")
    assert said in record.message and "secret" not in record.message


@pytest.mark.slow
def test_a_run_says_it_once_and_its_regrade_and_resume_keep_what_was_set(tmp_path):
    (outages := tmp_path / "outages").touch()
    name = "tests.support.plugins:PatchTask"
    task = {"name": name, "grading": "official"}
    rows = [command_row(each, task=task, outages=str(outages), expected="42") for each in "ab"]
    space = Workspace(tmp_path, rows, {"name": name, "agent": {"name": "nop"}})
    flag = ["--set", "metadata.expected=''"]
    first = space.run("--run-id", "r", *flag)
    assert (first.outcomes, first.err.count("Rows override grading")) == (["resolved"] * 2, 1)

    regrade = [*UNI_AGENT, "regrade", "--log-dir", space.log_dir, "--run-id", "r", "--result-path", space.result]
    space.flags = lambda model: []
    assert space.run(command=regrade).outcomes == ["resolved"] * 2

    del space.flags
    space.write(config={"name": name, "agent": {"name": "nop"}, "metadata": {"expected": ""}})
    resumed = space.run("--run-id", "r")
    assert (resumed.status, "what --set overrides in rows" in resumed.err) == (2, True)
