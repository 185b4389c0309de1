"""Agents that are complete programs: they run in the sandbox and own their loop."""

from uni_agent.agents.cli.base import CliAgent, CliConfig, Job, Launch
from uni_agent.agents.cli.transcript import Transcript
from uni_agent.sandbox.kits import Kit, Platform
from uni_agent.sandbox.packages import npm_kit

__all__ = ["CliAgent", "CliConfig", "Job", "Kit", "Launch", "Platform", "Transcript", "npm_kit"]
