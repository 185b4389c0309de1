"""Agents: what works on a task in its sandbox."""

from uni_agent.agents.base import Agent, AgentConfig, Episode, load_agent
from uni_agent.results.record import Stop

__all__ = ["Agent", "AgentConfig", "Episode", "Stop", "load_agent"]
