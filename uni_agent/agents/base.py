"""The base class of agents. The time limit, the log and the trajectory file are looked after outside them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

from uni_agent import plugins
from uni_agent.model import ModelConfig, ModelLink
from uni_agent.results.record import Stop
from uni_agent.results.recorder import Recorder
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.schema import Config, Seconds

BUILTIN = {
    "react": "uni_agent.agents.react:ReactAgent",
    "claude_code": "uni_agent.agents.cli.claude_code:ClaudeCodeAgent",
    "codex": "uni_agent.agents.cli.codex:CodexAgent",
    "mini_swe_agent": "uni_agent.agents.cli.mini_swe_agent:MiniSweAgent",
    "oracle": "uni_agent.agents.baselines:OracleAgent",
    "nop": "uni_agent.agents.baselines:NopAgent",
}


class AgentConfig(Config):
    """The keys under `agent` that all agents share. Declare an agent's own keys in a subclass."""

    name: str
    """`react`, `claude_code`, `codex`, `mini_swe_agent`, `oracle`, `nop`, an entry point's name, or
    `package.module:Class`."""
    model: ModelConfig = ModelConfig()
    """The sampling values and the endpoint."""
    run_timeout: Seconds | None = None
    """The agent's time limit in seconds. If unset, it is 7200, or what `sandbox.runtime_timeout` leaves."""
    clock: Literal["agent", "wall"] = "agent"
    """With `agent`, `run_timeout` counts only the time in which tools run and the model writes. With `wall` it also
    counts the endpoint's own queue, as a leaderboard may require."""


@dataclass(frozen=True)
class Episode:
    """What an agent works with."""

    sandbox: Sandbox
    messages: list[dict[str, Any]]  # already recorded
    raw_prompt: list[dict[str, Any]]  # the row's, before any template
    link: ModelLink | None  # None for an agent that needs no model
    recorder: Recorder
    solve: Callable[[Sandbox], Awaitable[str | None]]  # applies the task's reference solution, and gives its answer

    @property
    def model(self) -> ModelLink:
        assert self.link, "this agent's class says that it needs no model"
        return self.link


Settings = TypeVar("Settings", bound=AgentConfig)


class Agent(ABC, Generic[Settings]):
    """The base class of agents. Each attempt creates one. So does validation, so the constructor must do no work."""

    Config: ClassVar[type[AgentConfig]] = AgentConfig
    needs_model: ClassVar[bool] = True
    renders_own_prompt: ClassVar[bool] = False  # it gets the row's prompt, whatever `prompt_template` says

    def __init__(self, config: Settings) -> None:
        self.config = config

    def wire(self) -> str:
        """The wire format that it speaks, which `doctor` tries: chat, messages or responses."""
        return "chat"

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        """The sandbox that this agent needs, given the task's. Raise BadInput if that cannot serve."""
        return spec

    def is_direct(self, spec: SandboxSpec) -> bool:
        """Whether it calls the model from inside the sandbox, and not through `episode.model`."""
        return False

    async def prepare(self, sandbox: Sandbox) -> None:
        """Put into the sandbox what the agent needs. This is before its clock starts."""

    @abstractmethod
    async def run(self, episode: Episode) -> Stop:
        """Work, record each step, and say why it ended. It is cancelled at `run_timeout`, and must then stop all
        that it runs in the sandbox."""


def load_agent(name: str) -> type[Agent[Any]]:
    agent: type[Agent[Any]] = plugins.load_class("agents", name, BUILTIN, Agent)
    return agent
