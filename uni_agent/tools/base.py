"""The base class of tools, which a user's own tool subclasses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from uni_agent.sandbox import Sandbox
from uni_agent.schema import Config

MAX_OBSERVATION = 32_000  # bytes; of more, the model sees the head and the tail


class ToolConfig(Config):
    """One entry of `agent.tools`. Declare a tool's own keys in a subclass."""

    name: str
    """`stateful_shell`, `str_replace_editor`, `submit`, `finish`, an entry point's name, or `package.module:Class`."""


class Arguments(Config):
    """What the model passes. The fields of a subclass, with their descriptions, are the tool's JSON schema."""


class ToolError(Exception):
    """The call was wrong. The model sees the message, and may try again."""


@dataclass(frozen=True, slots=True)
class Observation:
    """The result of a tool call. The model sees `text`."""

    text: str
    timed_out: bool = False
    ends_episode: bool = False
    answer: str | None = None  # the agent's final answer, which the task may grade


Settings = TypeVar("Settings", bound=ToolConfig)
Given = TypeVar("Given", bound=Arguments)


class Tool(ABC, Generic[Settings, Given]):
    """The base class of ReAct's tools. Each episode creates one."""

    name: ClassVar[str]  # as the model sees it
    description: ClassVar[str]
    Config: ClassVar[type[ToolConfig]] = ToolConfig
    Arguments: ClassVar[type[Arguments]] = Arguments
    keeps_time: ClassVar[bool] = False  # it honours `action_timeout` itself; others are cancelled then

    def __init__(self, config: Settings, sandbox: Sandbox, action_timeout: float | None = None) -> None:
        self.config = config
        self.sandbox = sandbox
        self.action_timeout = action_timeout

    def start(self) -> None:
        """Begin any slow set-up in the background, while the model works on its first reply."""

    @abstractmethod
    async def call(self, arguments: Given) -> Observation:
        """Carry out one call by the model, and return what the model will see."""

    async def close(self) -> None:
        """Stop whatever a cancelled call left running."""
