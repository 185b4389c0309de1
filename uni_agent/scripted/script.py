"""What the scripted model is asked and what it answers, in terms that no wire format owns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from uni_agent.errors import BadInput
from uni_agent.schema import Config, KeyProblem, Text, parse
from uni_agent.yaml_files import read_yaml

# The shell tool of each agent, and its parameter.
SHELL_TOOLS = {"shell": "command", "Bash": "command", "bash": "command", "exec_command": "cmd"}


@dataclass(frozen=True)
class Request:
    """What the scripted model was asked."""

    prompt: str  # the text of all messages before the model's first turn
    turn: int  # how many turns of the model the conversation holds
    tools: list[str]
    body: dict[str, Any]
    headers: Mapping[str, str]


class Call(Config):
    """A tool call that the scripted model makes."""

    name: str
    arguments: dict[str, Any] | str = {}  # text is sent as it is, valid JSON or not


class Turn(Config):
    """One reply of the scripted model."""

    content: Text = ""
    reasoning: str | None = None
    shell: Text | None = None  # a call of whichever shell tool the agent offers
    calls: list[Call] = []
    cut_off: bool = False  # the reply ended at the token limit
    delay: float = Field(0, ge=0)
    # Faults.
    status: int = Field(200, ge=200, le=599)  # for an error, `content` is its message
    retry_after: Text | None = None
    hang_up: bool = False
    ending: str | None = None  # the reply's finish reason, in place of the proper one, such as "abort"

    def calls_for(self, request: Request) -> list[Call]:
        if self.shell is None:
            return self.calls
        name = next((name for name in SHELL_TOOLS if name in request.tools), "shell")
        return [Call(name=name, arguments={SHELL_TOOLS[name]: self.shell}), *self.calls]


class Conversation(Config):
    match: Text = ""
    turns: list[Turn]


class Script(Config):
    """The first conversation whose `match` is in the prompt answers. It keeps no state, so a retry replays it."""

    conversations: list[Conversation]

    @classmethod
    def load(cls, path: str | Path) -> Script:
        try:
            return parse(cls, read_yaml(path))
        except KeyProblem as problem:
            raise BadInput(f"{path}: {problem}") from None

    def __call__(self, request: Request) -> Turn:
        turns = next((each.turns for each in self.conversations if each.match in request.prompt), [])
        return turns[request.turn] if request.turn < len(turns) else Turn(content="The script has ended.")
