"""A scripted model over real HTTP, to test tasks, agents and configs with. It is not a model, and has no score."""

from uni_agent.scripted.script import Call, Request, Script, Turn
from uni_agent.scripted.server import ScriptedModel

__all__ = ["Call", "Request", "Script", "ScriptedModel", "Turn"]
