import pickle

import pytest

from tests.support.parts import ROOT
from tests.support.runs import command_row
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile
from uni_agent.errors import BadInput

RUN = RunEndpoint("http://run/v1", "run-key", "run-model")


@pytest.fixture
def resolve(tmp_path):
    def call(text, row=None, *, overrides=(), endpoint=RUN):
        (tmp_path / "c.yaml").write_text(text)
        config = TaskConfigFile.load(tmp_path / "c.yaml", overrides)
        return Resolver(config, endpoint).resolve(row or command_row("a"), "rows.jsonl, line 7")

    return call


def test_the_three_steps(resolve):
    entry = """
    - name: command
      eval_timeout: 5
      metadata: {setup: from-yaml}
      agent: {max_steps: 3, tools: [submit, stateful_shell], model: {temperature: 0.5, top_p: 0.9, model_name: y}}
    - name: unused
      anything: goes
    """
    agent = {"tools": [{"name": "finish"}], "max_steps": None, "model": {"top_p": 0.1, "base_url": "http://row"}}
    config = resolve(entry, command_row("a", task={"agent": agent, "prompt": "old"}))
    assert (config.agent.max_steps, [tool.name for tool in config.agent.tools]) == (3, ["finish"])
    assert config.agent.model.sampling() == {"temperature": 0.5, "top_p": 0.1}
    assert (config.endpoint.base_url, config.endpoint.model_name) == ("http://run/v1", "run-model")
    assert (config.metadata.setup, config.options.eval_timeout) == ("from-yaml", 5)
    assert config.messages == [{"role": "user", "content": "Task a."}]
    assert pickle.loads(pickle.dumps(config)) == config and "run-key" not in repr(config)


def test_no_key_of_the_users_goes_to_a_rows_endpoint(resolve):
    row = command_row("a", task={"agent": {"model": {"base_url": "http://row/v1"}}})
    config = resolve("{name: command, agent: {model: {api_key: yaml-key}}}", row, endpoint=RunEndpoint(api_key="k"))
    assert (config.endpoint.base_url, config.endpoint.api_key) == ("http://row/v1", None)


def test_template(resolve):
    row = command_row("a", note="{x} {{y}}", task={"prompt_template": [{"role": "user", "content": "row's"}]})
    config = resolve("{name: command, prompt_template: [{role: system, content: '{{{note}}} {instance_id}'}]}", row)
    assert config.messages == [{"role": "system", "content": "{{x} {{y}}} a"}]
    assert config.raw_prompt == row["prompt"]
    allowed = "{name: command, allow_answer_in_prompt: true, prompt_template: [{role: user, content: '{solution}'}]}"
    assert resolve(allowed).messages[0]["content"] == "touch done"


def test_structured_content_reaches_the_agent_unchanged(resolve):
    row = command_row("a", prompt=[{"type": "text", "text": "hi"}])
    assert resolve("name: command", row).messages == row["prompt"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("{instance_id.__class__}", "plain field"),
        ("{instance_id[0]}", "plain field"),
        ("{instance_id!r}", "plain field"),
        ("{instance_id:>9}", "plain field"),
        ("{}", "plain field"),
        ("{instance}", "Did you mean 'instance_id'"),
        ("{count}", "not text"),
        ("{solution}", "holds the answer"),
        ("{verify}", "holds the answer"),
        ("a } b", "literal braces"),
    ],
)
def test_bad_templates(resolve, content, said):
    with pytest.raises(BadInput, match=said) as caught:
        resolve(
            f"{{name: command, prompt_template: [{{role: user, content: '{content}'}}]}}", command_row("a", count=1)
        )
    assert "prompt_template.0.content" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("eval_timout: 1", "Did you mean 'eval_timeout'"),
        ("agent: {max_step: 1}", "agent: unknown key 'max_step'. Did you mean 'max_steps'"),
        ("agent: {name: nop, max_stepz: 1}", "unknown key 'max_stepz'"),
        ("agent: {name: reakt}", "agent.name: unknown name 'reakt'.*Known: .*oracle"),
        ("agent: {name: 'no.such:Class'}", "cannot load"),
        ("agent: {name: 'os:getcwd'}", "agent.name: .*not a subclass of Agent"),
        ("agent: {model: {temprature: 1}}", "agent.model: .*'temperature'"),
        ("agent: {max_steps: true}", "agent.max_steps"),
        ("agent: {run_timeout: .inf}", "agent.run_timeout"),
        ("agent: {tools: [{name: shell}]}", "agent.tools.0.name: .*stateful_shell"),
        ("agent: {tools: [{name: stateful_shell, env_vars: {a b: 1}}]}", "agent.tools.0.env_vars"),
        ("agent: react", "agent: "),
        ("sandbox: {provider: lokal}", "sandbox.provider: .*'local'"),
        ("sandbox: {sandbox_kwargs: {memory_g: 1}}", "sandbox.sandbox_kwargs: .*'memory_gb'"),
        ("sandbox: {image: ..}", "not an image reference"),
        ("sandbox: {runtime_timeout: 2000}\nagent: {run_timeout: 900}", "does not cover"),
    ],
)
def test_errors_name_file_row_and_key(resolve, text, said):
    with pytest.raises(BadInput, match=said) as caught:
        resolve(f"name: command\n{text}")
    assert "c.yaml" in str(caught.value) and "rows.jsonl, line 7" in str(caught.value)


@pytest.mark.parametrize(
    "task",
    [
        {"agent": {"name": "os:system"}},
        {"agent": {"executable": "/bin/sh"}},
        {"agent": {"tools": [{"name": "os:system"}]}},
        {"sandbox": {"provider": "os:system"}},
        {"sandbox": {"sandbox_kwargs": {"run_args": ["--privileged"]}}},
        {"allow_answer_in_prompt": True},
    ],
)
def test_what_a_row_may_not_set(resolve, task):
    with pytest.raises(BadInput, match=r"line 7: .*a row may not set this"):
        resolve("name: command", command_row("a", task=task))


def test_limits_are_derived_from_each_other(resolve):
    default = resolve("name: command")
    assert default.run_timeout == 7200 and default.sandbox.lifetime > 7200 + 1800
    given = resolve("{name: command, eval_timeout: 600, sandbox: {runtime_timeout: 3600}}")
    assert given.sandbox.lifetime == 3600 and 2400 < given.run_timeout < 3000


def test_set(resolve):
    overrides = ["agent.tools.0.env_vars.V=1.10", "agent.model.top_k=5", "sandbox.network=true", "sandbox.image=12"]
    config = resolve("{name: command, agent: {tools: [{name: stateful_shell}]}}", overrides=overrides)
    assert (config.agent.tools[0].env_vars, config.agent.model.top_k) == ({"V": "1.10"}, 5)
    assert (config.sandbox.network, config.sandbox.image) == (True, "12")
    for wrong in ("no-equals", "name.x=1", "a..b=1", "a=[1"):
        with pytest.raises(BadInput, match="--set"):
            resolve("name: command", overrides=[wrong])


def test_an_endpoint_is_needed_and_checked(resolve):
    with pytest.raises(BadInput, match="--base-url"):
        resolve("name: command", endpoint=RunEndpoint())
    with pytest.raises(BadInput, match="--base-url must be a URL"):
        resolve("name: command", endpoint=RunEndpoint("localhost:8000"))


def test_the_shipped_react_config(resolve):
    text = (ROOT / "examples/quickstart/inference/task_config_react.yaml").read_text()
    row = command_row("a", repo="x/y", problem_statement="It breaks.")
    config = resolve(text.replace("swe_bench", "command"), row, overrides=["sandbox.provider=local"])
    assert config.agent.max_steps == 100 and config.agent.tools[1].env_vars["PIP_PROGRESS_BAR"] == "off"
    assert "It breaks." in config.messages[1]["content"]
