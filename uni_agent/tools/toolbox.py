"""An episode's tools: their configs, their schemas, and calls that cannot go wrong for the model."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import PlainValidator

from uni_agent import plugins
from uni_agent.errors import BadInput, choices
from uni_agent.sandbox import FileError, Sandbox
from uni_agent.schema import KeyProblem, parse
from uni_agent.timeouts import Timeout
from uni_agent.tools.base import Observation, Tool, ToolConfig, ToolError

BUILTIN = {
    "str_replace_editor": "uni_agent.tools.editor:Editor",
    "stateful_shell": "uni_agent.tools.shell:ShellTool",
    "submit": "uni_agent.tools.submit:Submit",
    "finish": "uni_agent.tools.submit:Finish",
}
DEFAULT = ("str_replace_editor", "stateful_shell", "submit")


def load_tool(name: str) -> type[Tool[Any, Any]]:
    tool: type[Tool[Any, Any]] = plugins.load_class("tools", name, BUILTIN, Tool)
    return tool


def _parse_tools(entries: Any) -> tuple[ToolConfig, ...]:
    if not isinstance(entries, list | tuple | None):
        raise ValueError("must be a list, such as [{name: stateful_shell}, {name: submit}].")
    configs: dict[str, ToolConfig] = {}
    for index, given in enumerate(entries or DEFAULT):
        entry, key = {"name": given} if isinstance(given, str) else given, f"agent.tools.{index}"
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise KeyProblem(key, "needs a name, as in {name: submit}.")
        try:
            tool = load_tool(entry["name"])
        except BadInput as error:
            raise KeyProblem(f"{key}.name", str(error)) from None
        if tool.name in configs:
            raise KeyProblem(key, f"there is already a tool that the model sees as '{tool.name}'. Remove one.")
        configs[tool.name] = parse(tool.Config, entry, key)
    return tuple(configs.values())


ToolList = Annotated[Sequence[ToolConfig], PlainValidator(_parse_tools)]


class Toolbox:
    def __init__(self, configs: Sequence[ToolConfig], sandbox: Sandbox, action_timeout: float | None) -> None:
        tools = [load_tool(config.name)(config, sandbox, action_timeout) for config in configs]
        self._tools = {tool.name: tool for tool in tools}
        self.schemas = [schema_of(type(tool)) for tool in tools]

    async def __aenter__(self) -> Self:
        for tool in self._tools.values():
            tool.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for tool in self._tools.values():
            await tool.close()

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        """A wrong call is an observation. Only a fault of the sandbox is raised."""
        if name in ("submit", "finish") and name not in self._tools:
            name = next((other for other in ("submit", "finish") if other in self._tools), name)
        if not (tool := self._tools.get(name)):
            return Observation(f"Error: there is no tool '{name[:100]}'. {choices(name[:100], self._tools)}")
        try:
            given = parse(tool.Arguments, arguments)
            if tool.keeps_time or not tool.action_timeout:
                return await tool.call(given)
            async with Timeout(tool.action_timeout):
                return await tool.call(given)
        except KeyProblem as problem:
            return Observation(f"Error: wrong arguments for {name}: {str(problem)[:1000]}")
        except (ToolError, FileError) as error:
            return Observation(f"Error: {str(error)[:4000]}")
        except TimeoutError:
            return Observation(f"Error: {name} timed out.", timed_out=True)


@functools.cache
def schema_of(tool: type[Tool[Any, Any]]) -> dict[str, Any]:
    """Plain JSON Schema, with one `type` for each parameter: engines' tool parsers convert values by it."""
    schema = tool.Arguments.model_json_schema()
    properties = {}
    for name, full in schema["properties"].items():
        options = [option for option in full.get("anyOf", ()) if option.get("type") != "null"]
        plain = {**options[0], **full, "anyOf": None} if len(options) == 1 else full
        properties[name] = {key: value for key, value in plain.items() if key != "title" and value is not None}
    parameters = {"type": "object", "properties": properties, "required": schema.get("required", [])}
    parameters |= {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }
