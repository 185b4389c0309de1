"""From rows and YAML to one validated config for each row."""

from uni_agent.config.entries import TaskConfigFile
from uni_agent.config.models import RolloutConfig
from uni_agent.config.resolve import Resolver, RunEndpoint

__all__ = ["Resolver", "RolloutConfig", "RunEndpoint", "TaskConfigFile"]
