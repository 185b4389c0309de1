"""`uni-agent run --model-path`: rollouts through gateways that the run starts."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field

from uni_agent.batch.backend import Backend
from uni_agent.batch.options import PathText, RunOptions
from uni_agent.batch.plan import Plan
from uni_agent.config import RunEndpoint
from uni_agent.errors import BadInput
from uni_agent.gateway import Settings
from uni_agent.gateway.engines import engine_class
from uni_agent.schema import Count
from uni_agent.service.gateways.pool import GatewayPool, check_model
from uni_agent.service.gateways.process import gateway_process
from uni_agent.service.item import SessionSource

MAX_GATEWAYS = 256
ROLLOUTS_PER_GATEWAY = 64


class ModelOptions(RunOptions):
    """What the two commands that start gateways share."""

    model_path: PathText = Field(min_length=1)
    engine: str = "vllm"
    tool_parser: str = Field(default_factory=lambda: os.environ.get("TOOL_PARSER") or "qwen3_coder")
    gateway_count: Count | None = Field(None, le=MAX_GATEWAYS)
    max_model_len: Count | None = None


class GatewayOptions(ModelOptions):
    engine_url: Annotated[Sequence[str], BeforeValidator(lambda urls: [urls] if isinstance(urls, str) else urls)] = ()
    chat_template: PathText | None = None


def short_name(model_path: str) -> str:
    return os.path.basename(model_path.rstrip("/")) or "model"


class GatewayBackend(Backend):
    options: GatewayOptions

    def endpoint(self) -> RunEndpoint:
        return RunEndpoint(model_name=self.options.model or short_name(self.options.model_path), by_session=True)

    def model_path(self) -> str:
        return self.options.model_path

    @contextlib.asynccontextmanager
    async def sessions(self, plan: Plan) -> AsyncIterator[SessionSource]:
        options, settings = self.options, self._settings()
        engine_class(settings.engine).from_settings(settings)
        text, count = check_model(settings), options.gateway_count or self._enough_gateways(plan)
        async with GatewayPool(
            settings, lambda: gateway_process(settings), count, text, options.outage_timeout
        ) as pool:
            if not await pool.healthy():
                raise BadInput(
                    f"no engine answers at {', '.join(options.engine_url) or options.engine}. Check --engine-url, "
                    "that the server has finished starting, and UNI_AGENT_ENGINE_KEY if it wants a key."
                )
            yield pool.sessions

    def _enough_gateways(self, plan: Plan) -> int:
        if self.options.engine == "cpu":  # each would load the weights
            return 1
        at_once = min(self.options.concurrency, len(plan.rows) * self.options.n)
        return min(math.ceil(at_once / ROLLOUTS_PER_GATEWAY), 4)

    def _settings(self) -> Settings:
        options = self.options
        return Settings(
            model_path=options.model_path,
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
