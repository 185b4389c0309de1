"""A loopback URL in a sandbox that leads to one attempt's model endpoint, and nowhere else."""

from uni_agent.sandbox.tunnel.tunnel import Tunnel

__all__ = ["Tunnel"]
