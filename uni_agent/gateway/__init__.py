"""Chat APIs in front, token ids behind, and one token-exact record for each session. See docs/gateway.md."""

from uni_agent.gateway.admin import Admin
from uni_agent.gateway.engines import Engine, EngineError, Generation, Output, Overflow, Prompt
from uni_agent.gateway.server import Gateway
from uni_agent.gateway.session import Grant, Trajectory
from uni_agent.gateway.settings import SessionOptions, Settings, validate

__all__ = [
    "Admin",
    "Engine",
    "EngineError",
    "Gateway",
    "Generation",
    "Grant",
    "Output",
    "Overflow",
    "Prompt",
    "SessionOptions",
    "Settings",
    "Trajectory",
    "validate",
]
