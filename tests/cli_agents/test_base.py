"""What the CLI agents share, shown on the docs' example of a fourth one."""

import re
import shlex
from pathlib import Path

import pytest

from tests.cli_agents.conftest import CLIS
from tests.sandbox.conftest import cgroups  # noqa: F401
from tests.support.parts import ROOT
from tests.support.runs import command_row, replay
from uni_agent.agents import load_agent
from uni_agent.config import rows
from uni_agent.errors import BadInput, Kind
from uni_agent.results.record import Stop
from uni_agent.sandbox import SandboxSpec
from uni_agent.sandbox.provider import BUILTIN
from uni_agent.sandbox.providers.local.provider import LocalProvider
from uni_agent.schema import parse
from uni_agent.scripted import Turn

ACME = Path(__file__).with_name("acme")


@pytest.fixture
def acme(rollout, tmp_path, monkeypatch):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)
    (tmp_path / "acme_agent.py").write_text(example)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda *turns, **settings: rollout("acme_agent:Acme", replay(*turns), executable=str(ACME), **settings)


async def test_the_example_runs_the_executable_and_outlives_odd_events(acme):
    done = await acme(Turn(content="Hello.", shell="pwd"))
    assert (done.ending, done.record.agent_version) == (Stop.FINISHED, "7.0.1")
    assert (len(done.steps), done.steps[0]["message"], done.seen(0)) == (1, "Hello.", "/testbed")
    assert done.record.prompt_tokens > 0
    assert "an event of unknown shape" in done.log


async def test_the_images_copy_comes_first(acme):
    own = shlex.quote(ACME.read_text().replace("7.0.1", "8.0.2"))
    done = await acme(first=f"mkdir -p ~/.local/bin; cd ~/.local/bin; echo {own} >acme; chmod +x acme")
    assert (done.ending, done.record.agent_version) == (Stop.FINISHED, "8.0.2")


@pytest.mark.parametrize(
    ("turn", "ending"),
    [
        (Turn(status=403), Kind.MODEL_AUTH),
        (Turn(status=413), Kind.MODEL_REQUEST),
        (Turn(status=400, content="prompt is too long"), Stop.CONTEXT),
        ("pkill -f 'bin/acm[e]'", "agent_killed"),
        ("pkill -SEGV -f 'bin/acm[e]'", "agent_killed"),
    ],
)
async def test_what_happened_decides_not_what_it_claims(acme, turn, ending):
    assert (await acme(turn)).ending == ending


async def test_a_cli_that_crashes_in_a_sandbox_which_its_command_exhausted_is_no_error(acme, cgroups):  # noqa: F811
    crash = "printf '\\377'"  # which this CLI cannot decode
    assert (await acme(crash)).ending == Kind.AGENT_CRASHED
    done = await acme(f"head -c 500M /dev/zero | tail -n 1; {crash}", limits={"memory_gb": 0.2})
    assert done.ending == "out_of_memory"


def validate(name="claude_code", network=False, **settings):
    agent = load_agent(name)
    return agent(parse(agent.Config, {"name": name, **settings}, "agent")).sandbox_spec(SandboxSpec(network=network))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"executable": "/absent/claude"}, "agent.executable: /absent/claude is not a program"),
        ({"executable": str(ROOT / "docs")}, "docs/claude is not a program"),
        ({"connection": "direct"}, "sandbox.network: .* Set it to true"),
        ({"max_turns": 0}, "agent.max_turns"),
        ({"max_steps": 5}, "Did you mean 'max_turns'"),
        ({"name": "codex", "network": True, "connection": "direct", "model": {"top_p": 0.5}}, "only the tunnel"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(BadInput, match=message):
        validate(**settings)


@pytest.mark.parametrize("provider", BUILTIN)
def test_no_bundled_provider_connects_directly_by_default(provider):
    for agent in map(load_agent, CLIS):
        assert not agent(agent.Config(name="cli")).is_direct(SandboxSpec(provider=provider, network=True))


def test_a_provider_with_no_tunnel_connects_directly(monkeypatch):
    monkeypatch.setattr(LocalProvider, "carries_tunnel", False)
    with pytest.raises(BadInput, match="a direct connection"):
        validate()
    with pytest.raises(BadInput, match="has no tunnel"):
        validate(network=True, connection="tunnel")


def test_a_row_cannot_choose_a_direct_connection():
    with pytest.raises(BadInput, match=r"agent\.connection"):
        rows.task_of(command_row("a", task={"agent": {"connection": "direct"}}))
