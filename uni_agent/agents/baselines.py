"""The two agents that check a benchmark: `oracle` must resolve every task, and `nop` none."""

from __future__ import annotations

from typing import Any

from pydantic import model_validator

from uni_agent.agents.base import BUILTIN, Agent, AgentConfig, Episode, load_agent
from uni_agent.results.record import Stop


class BaselineConfig(AgentConfig):
    @model_validator(mode="before")
    @classmethod
    def _drop_keys_of_other_agents(cls, data: Any) -> Any:
        """So that `--set agent.name=oracle` works on any config, and a misspelt key is still refused."""
        if not isinstance(data, dict) or data.keys() <= cls.model_fields.keys():
            return data
        theirs = {key for name in BUILTIN for key in load_agent(name).Config.model_fields} - set(cls.model_fields)
        return {key: value for key, value in data.items() if key not in theirs}


class NopAgent(Agent[BaselineConfig]):
    Config = BaselineConfig
    needs_model = False

    async def run(self, episode: Episode) -> Stop:
        episode.recorder.message("assistant", "Did nothing.")
        return Stop.FINISHED


class OracleAgent(NopAgent):
    async def run(self, episode: Episode) -> Stop:
        episode.recorder.answer = await episode.solve(episode.sandbox) or ""
        episode.recorder.message("assistant", "Applied the reference solution.")
        return Stop.FINISHED
