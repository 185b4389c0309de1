"""What every provider must do, as checks that anyone can run. Each takes a SandboxSpec and raises if it is not met."""

from uni_agent.sandbox.conformance import commands, life, tunnel
from uni_agent.sandbox.conformance.base import CHECKS

__all__ = ["CHECKS", "commands", "life", "tunnel"]
