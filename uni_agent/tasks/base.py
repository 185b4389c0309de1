"""The base class of task families. The caller starts and stops sandboxes, retries, and records the outcome."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import ConfigDict, Field

from uni_agent import plugins
from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.schema import Config, Text

BUILTIN = {
    "command": "uni_agent.tasks.command:CommandTask",
    "harbor": "uni_agent.tasks.harbor.task:HarborTask",
    "own_repo": "uni_agent.tasks.own_repo.task:OwnRepoTask",
    "r2e_gym": "uni_agent.tasks.r2e_gym.task:R2eTask",
    "swe_bench": "uni_agent.tasks.swe_bench.task:SweBenchTask",
    "swe_bench_multilingual": "uni_agent.tasks.swe_bench_multilingual.task:MultilingualTask",
    "swe_gym": "uni_agent.tasks.swe_gym.task:GymTask",
    "swe_rebench": "uni_agent.tasks.swe_rebench.task:RebenchTask",
    "swe_smith": "uni_agent.tasks.swe_smith.task:SmithTask",
}


class TaskMetadata(Config):
    """A row's `metadata`. It may hold further keys."""

    model_config = ConfigDict(extra="allow")

    instance_id: Text = Field(min_length=1, max_length=512)


@dataclass(frozen=True)
class TaskOptions:
    eval_timeout: float = 1800
    grading: Literal["strict", "official"] = "strict"
    network_if_needed: bool = False  # the grading sandbox has no network, and the task may open one that has


@dataclass(frozen=True)
class Grade:
    """The result of grading. `reward` can give partial credit, and is otherwise 1 or 0."""

    resolved: bool
    reward: float | None = None  # for partial credit; unset means 1 if resolved, else 0
    timed_out: bool = False  # the tests passed `eval_timeout`
    output: bytes = b""  # kept as test_output.txt
    flags: tuple[str, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)  # kept as grade.json; `failed_tests` is a list of names


Metadata = TypeVar("Metadata", bound=TaskMetadata)


class Task(ABC, Generic[Metadata]):
    """One row's task. Each attempt creates one. So does validation, so the constructor must do no work.

    Raise Fault for what is not the agent's doing, and Wrecked for work that the agent ruined.
    """

    Config: ClassVar[type[TaskMetadata]] = TaskMetadata
    # If true, the agent's work is its patch, and `grade` gets a fresh sandbox on which `prepare` has not run.
    graded_by_patch: ClassVar[bool] = False
    # If true, strict grading starts with no network, and the task itself finds the instances that need one.
    limits_grading_network: ClassVar[bool] = False
    answer_fields: ClassVar[frozenset[str]] = frozenset()  # metadata that a prompt may not show, beyond the usual
    grading_sandbox: SandboxSpec | None = None  # what `grading_sandbox_spec` gave, for a task that starts one itself

    def __init__(self, metadata: Metadata, options: TaskOptions) -> None:
        self.metadata = metadata
        self.options = options
        self.answer = ""  # the agent's final answer; it is set before `grade` is called

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        """The sandbox that this task needs, given the configured one. Raise BadInput if that cannot serve."""
        return spec

    def grading_sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        """The fresh sandbox in which the work is graded, given one with the image of `sandbox_spec`."""
        return spec

    def has_solution(self) -> bool:
        return type(self).solve is not Task.solve

    async def prepare(self, sandbox: Sandbox) -> None:
        """Make the sandbox ready for the agent."""

    async def solve(self, sandbox: Sandbox) -> str | None:
        """Apply the reference solution, for the agent `oracle`. A text that is returned is its final answer."""
        raise Fault(Kind.SETUP_FAILED, "this task has no reference solution")

    async def take_patch(self, sandbox: Sandbox) -> bytes | None:
        """The agent's change, kept as patch.diff. Also called after a fault, to save the work so far."""
        return None

    @abstractmethod
    async def grade(self, sandbox: Sandbox, patch: bytes | None) -> Grade:
        """Test the agent's work, and return the verdict. It must be safe to call again."""


def load_task(name: str) -> type[Task[Any]]:
    task: type[Task[Any]] = plugins.load_class("tasks", name, BUILTIN, Task)
    return task
