"""The tools that end an episode."""

from __future__ import annotations

from pydantic import ConfigDict

from uni_agent.tools.base import Arguments, Observation, Tool, ToolConfig


class Anything(Arguments):
    model_config = ConfigDict(extra="ignore")


class Submit(Tool[ToolConfig, Anything]):
    name = "submit"
    description = "Hand in your work and end the session. Call it once the task is done."
    Arguments = Anything

    async def call(self, arguments: Anything) -> Observation:
        return Observation("Submitted.", ends_episode=True)


class Finish(Submit):
    name = "finish"
