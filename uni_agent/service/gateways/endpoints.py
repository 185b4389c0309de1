"""`--model-path`: each attempt gets a session on one of the gateways that the service starts."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import math
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

from uni_agent import files
from uni_agent.config import RunEndpoint
from uni_agent.errors import BadInput
from uni_agent.gateway import Settings
from uni_agent.gateway.engines import engine_class
from uni_agent.model import Endpoint
from uni_agent.service.gateways.pool import GatewayPool, check_model
from uni_agent.service.gateways.process import gateway_process
from uni_agent.service.item import SessionSource
from uni_agent.service.mode import Endpoints
from uni_agent.service.options import ServiceOptions
from uni_agent.service.scheduling.engines import Servers

ROLLOUTS_PER_GATEWAY = 64
MAX_TEMPLATE = 16 << 20


def short_name(model_path: str) -> str:
    return os.path.basename(model_path.rstrip("/")) or "model"


class GatewayEndpoints(Endpoints):
    model_path: str

    def __init__(self, options: ServiceOptions, model_path: str, model_name: str | None = None) -> None:
        name = model_name or options.model or short_name(model_path)
        super().__init__(RunEndpoint(model_name=name, by_session=True), model_path)
        self._options = options

    def manifest(self) -> dict[str, Any]:
        options = self._options
        settings = {"tool_parser": options.tool_parser, "max_model_len": options.max_model_len}
        if options.chat_template:
            with files.open_input(options.chat_template) as file:
                settings["chat_template_sha256"] = hashlib.sha256(file.read(MAX_TEMPLATE)).hexdigest()
        return {"gateway": {name: value for name, value in settings.items() if value}}

    @contextlib.asynccontextmanager
    async def open(self, concurrency: int) -> AsyncIterator[SessionSource]:
        options, settings = self._options, self.settings()
        engine_class(settings.engine).from_settings(settings)
        enough = 1 if options.engine == "cpu" else min(math.ceil(concurrency / ROLLOUTS_PER_GATEWAY), 4)
        text, count = await asyncio.to_thread(check_model, settings), options.gateway_count or enough
        async with GatewayPool(
            settings, lambda: gateway_process(settings), count, text, options.outage_timeout
        ) as pool:
            if not await pool.healthy():
                raise BadInput(
                    f"no engine answers at {', '.join(options.engine_url) or options.engine}. Check --engine-url, "
                    "that the server has finished starting, and UNI_AGENT_ENGINE_KEY if it wants a key."
                )
            yield pool.sessions

    async def servers(self, endpoint: Endpoint | None) -> Servers:
        settings = self.settings()
        roots = dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in settings.engine_urls)
        return Servers(tuple(roots), {"Authorization": f"Bearer {settings.engine_key}"} if settings.engine_key else {})

    def settings(self) -> Settings:
        options = self._options
        return Settings(
            model_path=self.model_path,
            tool_parser=options.tool_parser,
            engine=options.engine,
            engine_urls=options.engine_url,
            engine_key=os.environ.get("UNI_AGENT_ENGINE_KEY", "").strip() or None,
            host=_host(),
            max_model_len=options.max_model_len,
            chat_template=options.chat_template,
        )


def _host() -> str:
    """Loopback, unless attempts run on Ray, whose workers may be on other nodes."""
    ray = sys.modules.get("ray")
    return str(ray.util.get_node_ip_address()) if ray and ray.is_initialized() else "127.0.0.1"
