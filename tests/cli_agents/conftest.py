"""Rollouts of the real CLIs, in this process, in sandboxes whose network is off."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.clis import cli_env
from tests.support.parts import program
from uni_agent.agents import load_agent
from uni_agent.errors import Fault
from uni_agent.model import Endpoint, ModelPool
from uni_agent.model.supervisor import Supervisor
from uni_agent.results.record import Record
from uni_agent.results.recorder import Recorder
from uni_agent.sandbox import ProviderConfig, Sandbox, SandboxSpec
from uni_agent.schema import parse
from uni_agent.scripted import ScriptedModel
from uni_agent.service.episode import EpisodeResult, run_episode

KEY = "the-real-key-0123"
CLIS = ["claude_code", "codex", "mini_swe_agent"]
MINI_SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@dataclass
class Rollout:
    ending: object  # a Stop, the kind of a Fault, or the flag of a Wrecked
    requests: list
    record: Record
    folder: Path
    after: str  # the output of `then`
    result: EpisodeResult | None

    @property
    def log(self):
        return (self.folder / "task.log").read_text()

    @property
    def steps(self):
        steps = json.loads((self.folder / "trajectory.json").read_text())["steps"]
        return [step for step in steps if step["source"] == "agent"]

    def seen(self, step):
        return "".join(result["content"] for result in self.steps[step]["observation"]["results"])


@pytest.fixture
def rollout(tmp_path, monkeypatch):
    program("bwrap")

    async def run(name, policy, *, messages=None, first="", then="", limits=None, **settings):
        monkeypatch.setenv("XDG_CACHE_HOME", cli_env(name)["XDG_CACHE_HOME"] if name in CLIS else str(tmp_path))
        agent_class = load_agent(name)
        agent = agent_class(parse(agent_class.Config, {"name": name, **settings}))
        record, requests, pool = Record("a", "a", 0, "a"), [], ModelPool(1)
        recorder = Recorder(tmp_path / "log", record, name)
        messages = messages or [{"role": "user", "content": "Do the task."}]
        with ScriptedModel(lambda request: requests.append(request) or policy(request)) as model:
            async with Sandbox(agent.sandbox_spec(SandboxSpec(options=ProviderConfig(**limits or {})))) as sandbox:
                sandbox.workdir = "/testbed"
                assert (await sandbox.exec(first or "true")).ok
                config = SimpleNamespace(agent=agent.config, messages=messages, raw_prompt=messages, run_timeout=300)
                endpoint, result = Endpoint(model.base_url, KEY, "the-model"), None
                parts = {"endpoint": endpoint, "pool": pool, "supervisor": Supervisor(), "recorder": recorder}
                try:
                    await agent.prepare(sandbox)
                    result = await run_episode(config, agent, None, sandbox, **parts)
                    ending = result.wreck.flag if result.wreck else result.stop
                except Fault as fault:
                    ending = fault.kind
                    print(fault)
                after = (await sandbox.exec(then or "true")).text
        await pool.close()
        recorder.close()
        done = Rollout(ending, requests, record, tmp_path / "log", after, result)
        print(done.log[-6000:])
        return done

    return run
