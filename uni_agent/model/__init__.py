"""Talking to a model endpoint: pooled connections, retries, and holding back as a whole."""

from uni_agent.model.client import ModelLink, ModelPool, Refused
from uni_agent.model.clock import Clock
from uni_agent.model.endpoint import Endpoint, ModelConfig

__all__ = ["Clock", "Endpoint", "ModelConfig", "ModelLink", "ModelPool", "Refused"]
