"""The tools that a ReAct agent offers its model."""

from uni_agent.tools.base import Arguments, Observation, Tool, ToolConfig, ToolError
from uni_agent.tools.toolbox import Toolbox, ToolList

__all__ = ["Arguments", "Observation", "Tool", "ToolConfig", "ToolError", "ToolList", "Toolbox"]
