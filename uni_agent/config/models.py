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
    image: str | None = None
    image_map: ImageMap | None = None
    runtime_timeout: Seconds | None = None
    network: bool = False
    grading_network: bool | None = None
    sandbox_kwargs: dict[str, Any] | None = None


class TemplateMessage(Config):
    role: Literal["system", "developer", "user", "assistant"]
    content: str


class Entry(Config):
    """An entry with a row merged over it. `agent` and `metadata` are checked by the classes that they name."""

    name: str
    sandbox: SandboxConfig = SandboxConfig()
    agent: dict[str, Any] = {}
    prompt_template: list[TemplateMessage] | None = Field(None, min_length=1)
    prompt: Any = None
    metadata: dict[str, Any] = {}
    eval_timeout: Seconds = 1800
    run_gold_patch: bool = False
    grading: Literal["strict", "official"] = "strict"
    allow_answer_in_prompt: bool = False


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
