"""Gateways as Ray actors, spread over the nodes, in front of verl's LLM servers."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from uni_agent.config import RunEndpoint
from uni_agent.errors import Fault, Kind
from uni_agent.executors.ray.fleet import START_TIMEOUT
from uni_agent.executors.ray.remote import Remote, live_nodes
from uni_agent.framework.engine import VerlEngine
from uni_agent.framework.settings import DEFAULT_GATEWAYS
from uni_agent.gateway import Gateway, Settings
from uni_agent.model import Endpoint
from uni_agent.service.gateways.endpoints import short_name
from uni_agent.service.gateways.pool import GatewayPool, Running, check_model
from uni_agent.service.gateways.process import serving
from uni_agent.service.gateways.sessions import GatewaySessions
from uni_agent.service.mode import Endpoints
from uni_agent.service.options import ServiceOptions
from uni_agent.service.scheduling.engines import Servers


@dataclass(frozen=True)
class GatewayConfig:
    """All that a gateway is made from."""

    settings: Settings
    engine: VerlEngine
    template: str | None  # verl's `custom_chat_template`, which is the text itself

    @classmethod
    def of(cls, config: Any, client: Any) -> GatewayConfig:
        model, rollout = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
        is_default = rollout.multi_turn.format == "hermes"  # verl's default, which says nothing of the checkpoint
        settings = Settings(
            model_path=model.get("tokenizer_path") or model.path,
            tool_parser=None if is_default else rollout.multi_turn.format,
            fallback_parser="hermes" if is_default else Settings.fallback_parser,
            chat_template_kwargs=dict(config.data.get("apply_chat_template_kwargs") or {}),
        )
        engine = VerlEngine(client, rollout.name, rollout.max_model_len, rollout.get("logprobs_mode"))
        engine.shares_keys = not rollout.get("full_determinism")
        return cls(settings, engine, model.get("custom_chat_template"))

    @contextlib.contextmanager
    def here(self) -> Iterator[Settings]:
        """The settings on this node."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".jinja") as file:
            file.write(self.template or "")
            file.flush()
            host, template = ray.util.get_node_ip_address(), file.name if self.template else None
            yield dataclasses.replace(self.settings, host=host, chat_template=template)


class GatewayActor:
    def __init__(self) -> None:
        self._stack = contextlib.AsyncExitStack()

    async def start(self, config: GatewayConfig) -> str:
        with config.here() as settings:
            return await self._stack.enter_async_context(serving(Gateway(settings, config.engine)))

    async def live(self) -> None:
        """The call fails when the actor dies, and never ends otherwise."""
        await asyncio.Event().wait()


class TrainerEndpoints(Endpoints):
    """Gateways in front of the LLM servers of a verl that is already running."""

    def __init__(self, config: Any, client: Any, options: ServiceOptions) -> None:
        path = config.actor_rollout_ref.model.path
        super().__init__(RunEndpoint(model_name=short_name(path), by_session=True), path)
        self._gateway = GatewayConfig.of(config, client)
        self._gateway.engine.silence_timeout = options.pause_timeout  # a request waits in verl while the trainer works
        self._options = options
        self._client = client

    async def servers(self, endpoint: Endpoint | None) -> Servers:
        """verl's balancer names each server by its address. Those of a replica with no GPU have none."""
        try:
            names = await self._client._load_balancer.get_all_servers.remote()
        except (AttributeError, ray.exceptions.RayError):  # a client that routes by itself, or Ray is going down
            names = []
        urls = (f"http://{name}" if re.fullmatch(r".+:\d+", name) else name for name in map(str, names))
        return Servers(tuple(urls), we_place=False)

    @contextlib.asynccontextmanager
    async def open(self, concurrency: int) -> AsyncIterator[GatewaySessions]:
        count = self._options.gateway_count or DEFAULT_GATEWAYS
        async with _gateway_actors(self._gateway, count, self._options.outage_timeout) as sessions:
            yield sessions


@contextlib.asynccontextmanager
async def _gateway_actors(config: GatewayConfig, count: int, patience: float) -> AsyncIterator[GatewaySessions]:
    with config.here() as settings:
        text = await asyncio.to_thread(check_model, settings)
    placed = Counter[str]()
    async with GatewayPool(settings, lambda: _launch(config, placed), count, text, patience) as pool:
        yield pool.sessions


@contextlib.asynccontextmanager
async def _launch(config: GatewayConfig, placed: Counter[str]) -> AsyncIterator[Running]:
    """On the node with the fewest. A start that fails stays counted, so that the next goes elsewhere."""
    nodes = await live_nodes()
    if not nodes:
        raise Fault(Kind.WORKER_DIED, "Ray has no node for a gateway")
    # A head that declares no CPUs is to be left alone.
    node = min(nodes, key=lambda each: (not each.cpus, placed[each.id]))
    placed[node.id] += 1
    remote = Remote(node)

    async def ended() -> None:
        with contextlib.suppress(Fault):
            await remote.call("live")
        placed[node.id] -= 1

    try:
        yield Running(await _start(remote, config), ended)
    finally:
        await remote.close()


async def _start(remote: Remote, config: GatewayConfig) -> str:
    try:
        async with asyncio.timeout(START_TIMEOUT):
            await remote.load(f"{__name__}:GatewayActor")
            return str(await remote.call("start", config))
    except TimeoutError:
        late = f"no gateway started on Ray node {remote.node.address} within {START_TIMEOUT} s"
        raise Fault(Kind.WORKER_DIED, late) from None
