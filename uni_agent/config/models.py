"""The keys of a task config entry, and what they come to for one row."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from uni_agent.agents import Agent, AgentConfig, load_agent
from uni_agent.model import Endpoint
from uni_agent.sandbox import SandboxSpec
from uni_agent.sandbox.image_map import ImageMap
from uni_agent.schema import Config, Seconds
from uni_agent.tasks import Task, TaskMetadata, TaskOptions, load_task


class SandboxConfig(Config):
    provider: str = "local"
    """Where sandboxes run: `local`, `docker`, `modal`, `vefaas`, an entry point's name, or `package.module:Class`."""
    image: str | None = None
    """The container image, which the row usually gives. With none, `local` shows the host's system folders and the
    other providers use `python:3.12`."""
    image_map: ImageMap | None = None
    """Patterns that redirect image references to a mirror. A row may not set it."""
    runtime_timeout: Seconds | None = None
    """The sandbox's lifetime in seconds. If unset, it is derived from the other time limits."""
    network: bool = False
    """Whether the agent has a network. An agent CLI reaches the model through the tunnel either way, unless
    `agent.connection` is `direct`."""
    grading_network: bool | None = None
    """Whether a fresh grading sandbox has a network. If unset, strict grading has one only where the gold patch needs
    it, and other grading has one except on `local`."""
    sandbox_kwargs: dict[str, Any] | None = None
    """The sandbox's resource limits, and the provider's own keys."""


class TemplateMessage(Config):
    role: Literal["system", "developer", "user", "assistant"]
    content: str


class Entry(Config):
    """An entry with a row merged over it. `agent` and `metadata` are checked by the classes that they name."""

    name: str
    """The task family."""
    sandbox: SandboxConfig = SandboxConfig()
    """The sandbox's settings."""
    agent: dict[str, Any] = {}
    """The agent's settings."""
    prompt_template: list[TemplateMessage] | None = Field(None, min_length=1)
    """Messages, each with `role` and `content`, that replace the row's prompt. `{name}` stands for a text field of
    `metadata`."""
    prompt: Any = None
    """The prompt. The row's top-level `prompt` replaces it."""
    metadata: dict[str, Any] = {}
    """Defaults for the rows' metadata."""
    eval_timeout: Seconds = 1800
    """The time limit for the tests, in seconds."""
    run_gold_patch: bool = False
    """Apply the reference solution, which is the same as the agent `oracle`."""
    grading: Literal["strict", "official"] = "strict"
    """`strict` blocks known shortcuts. `official` follows the data set's own harness."""
    allow_answer_in_prompt: bool = False
    """Let `prompt_template` show a field that contains the answer."""


@dataclass(frozen=True)
class RolloutConfig:
    """All that an attempt needs. It can be pickled."""

    task_name: str
    metadata: TaskMetadata
    options: TaskOptions
    agent: AgentConfig
    run_timeout: float
    sandbox: SandboxSpec
    grading_sandbox: SandboxSpec  # for a task that is graded by its patch
    messages: list[dict[str, Any]]
    raw_prompt: list[dict[str, Any]]
    endpoint: Endpoint | None  # None if the agent needs none, or a gateway session gives it
    data_source: str | None = field(default=None)

    @property
    def instance_id(self) -> str:
        return self.metadata.instance_id

    @property
    def repo(self) -> str | None:
        repo = getattr(self.metadata, "repo", None)
        return repo if isinstance(repo, str) else None

    def make_task(self) -> Task[Any]:
        task = load_task(self.task_name)(self.metadata, self.options)
        task.grading_sandbox = self.grading_sandbox
        return task

    def make_agent(self) -> Agent[Any]:
        return load_agent(self.agent.name)(self.agent)
