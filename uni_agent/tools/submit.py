"""The tools that end an episode."""

from __future__ import annotations

from typing import Any

import orjson
from pydantic import ConfigDict, Field, field_validator

from uni_agent.tools.base import Arguments, Observation, Tool, ToolConfig


class Anything(Arguments):
    model_config = ConfigDict(extra="allow")


class FinalAnswer(Anything):
    answer: str | None = Field(None, description="Your final answer, if the task asks for one.")

    @field_validator("answer", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        """Models also send a number or a list."""
        return value if isinstance(value, str | None) else orjson.dumps(value).decode()


class Submit(Tool[ToolConfig, Anything]):
    name = "submit"
    description = "Hand in your work and end the session. Call it once the task is done."
    Arguments = Anything

    async def call(self, arguments: Anything) -> Observation:
        """`submit` also serves a model that calls `finish`, so it keeps an answer too."""
        answer = FinalAnswer(answer=getattr(arguments, "answer", None)).answer
        return Observation("Submitted.", ends_episode=True, answer=answer)


class Finish(Submit):
    name = "finish"
    description = "Give your final answer, or hand in your work, and end the session. Call it once the task is done."
    Arguments = FinalAnswer
