"""`stateful_shell`, which the model sees as `shell`."""

from __future__ import annotations

from pydantic import Field

from uni_agent.sandbox import Sandbox
from uni_agent.sandbox.shell import Shell
from uni_agent.schema import Count, EnvVars, Seconds
from uni_agent.tools.base import MAX_OBSERVATION, Arguments, Observation, Tool, ToolConfig, ToolError

DEFAULT_TIMEOUT = 180


class ShellConfig(ToolConfig):
    command_timeout: Seconds | None = None
    """The time limit for one command, in seconds. It is `agent.action_timeout` if that is lower or is the only one set,
    and 180 if neither is set."""
    env_vars: EnvVars = {}
    """Environment variables for the shell."""
    width: Count = 120
    """The value of `COLUMNS`."""
    height: Count = 40
    """The value of `LINES`."""


class ShellArguments(Arguments):
    command: str = Field(description="The bash text to run. It may have several lines.")


class ShellTool(Tool[ShellConfig, ShellArguments]):
    name = "shell"
    description = (
        "Run a command in bash. The folder, variables and functions carry over to the next call. "
        "There is no terminal and no input, so use non-interactive options, and start servers in the background. "
        "A command that takes too long is stopped, and of long output you see the start and the end."
    )
    Config = ShellConfig
    Arguments = ShellArguments
    keeps_time = True

    def __init__(self, config: ShellConfig, sandbox: Sandbox, action_timeout: float | None = None) -> None:
        super().__init__(config, sandbox, action_timeout)
        self._timeout = min(filter(None, (config.command_timeout, action_timeout)), default=DEFAULT_TIMEOUT)
        size = {"COLUMNS": str(config.width), "LINES": str(config.height)}
        self._shell = Shell(sandbox, {**size, **config.env_vars})

    def start(self) -> None:
        self._shell.warm_up()

    async def call(self, arguments: ShellArguments) -> Observation:
        if "\0" in arguments.command:
            raise ToolError("the command holds a NUL character, which bash cannot take. Write it as \\0 for printf.")
        done = await self._shell.run(arguments.command, timeout=self._timeout, limit=MAX_OBSERVATION)
        text = done.output.decode(errors="replace")
        lines = [text.removesuffix("\n")] if text else []
        if done.timed_out:
            lines.append(f"[The command timed out after {self._timeout:g} s and was stopped.]")
        else:
            lines.append(f"[exit status {done.status}]")
        if done.state_lost:
            lines.append("[The shell was restarted in the same folder. Variables and functions are gone.]")
        return Observation("\n".join(lines), timed_out=done.timed_out)

    async def close(self) -> None:
        await self._shell.close()
