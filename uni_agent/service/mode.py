"""How a service runs: its options, which also choose the executor, and where its model endpoints come from."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from uni_agent.config import RunEndpoint
from uni_agent.errors import BadInput
from uni_agent.model import Endpoint
from uni_agent.model.pool import proxy_for
from uni_agent.service.item import SessionSource
from uni_agent.service.options import GatewayOptions, ServiceOptions
from uni_agent.service.scheduling.engines import Servers


class Endpoints:
    """A model API at a fixed URL. The subclasses give each attempt a gateway session instead."""

    def __init__(self, endpoint: RunEndpoint, model_path: str | None = None) -> None:
        self.endpoint = endpoint
        self.model_path = model_path

    def manifest(self) -> dict[str, Any]:
        """The settings that decide what the model is shown and how its replies are read, for a run's manifest."""
        return {}

    async def servers(self, endpoint: Endpoint | None) -> Servers:
        """The servers behind a rollout's endpoint, which is None if a gateway session gives it."""
        assert endpoint
        root = str(endpoint).rstrip("/").removesuffix("/v1")
        return Servers((root,), endpoint.headers("metrics"), proxy_for(endpoint))

    @contextlib.asynccontextmanager
    async def open(self, concurrency: int) -> AsyncIterator[SessionSource | None]:
        """Start what serves this many rollouts at once. Raises BadInput if that cannot be done."""
        yield None


@dataclass(frozen=True)
class Mode:
    options: ServiceOptions
    endpoints: Endpoints
    salt: str = field(default_factory=lambda: os.urandom(8).hex())  # part of the label on its sandboxes


def endpoints_for(options: ServiceOptions) -> Endpoints:
    if not options.model_fields_set & GatewayOptions.model_fields.keys():
        return Endpoints(RunEndpoint(options.base_url, options.api_key, options.model))
    if not options.model_path:
        raise BadInput("--model-path: is missing. Add it.")
    from uni_agent.service.gateways.endpoints import GatewayEndpoints

    return GatewayEndpoints(options, options.model_path)
