"""The one path for model calls. `link` is its centre, `dialects` knows the wire formats, `relay` serves agent CLIs."""

from uni_agent.model.clock import Clock
from uni_agent.model.endpoint import Endpoint, ModelConfig
from uni_agent.model.link import ModelLink
from uni_agent.model.pool import ModelPool
from uni_agent.model.refusals import Refused

__all__ = ["Clock", "Endpoint", "ModelConfig", "ModelLink", "ModelPool", "Refused"]
