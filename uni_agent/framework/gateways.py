"""Gateways as Ray actors, spread over the nodes, in front of verl's LLM servers."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from uni_agent.errors import Fault, Kind
from uni_agent.executors.ray.fleet import START_TIMEOUT
from uni_agent.executors.ray.remote import Remote, live_nodes
from uni_agent.framework.engine import VerlEngine
from uni_agent.gateway import Gateway, Settings
from uni_agent.service.gateways.pool import GatewayPool, Running, check_model
from uni_agent.service.gateways.process import serving
from uni_agent.service.gateways.sessions import GatewaySessions


@dataclass(frozen=True)
class Blueprint:
    """All that a gateway is made from."""

    settings: Settings
    engine: VerlEngine
    template: str | None  # verl's `custom_chat_template`, which is the text itself

    @classmethod
    def of(cls, config: Any, client: Any) -> Blueprint:
        model, rollout = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
        settings = Settings(
            model_path=model.get("tokenizer_path") or model.path,
            tool_parser=rollout.multi_turn.format,
            chat_template_kwargs=dict(config.data.get("apply_chat_template_kwargs") or {}),
        )
        return cls(settings, VerlEngine(client, rollout.name, rollout.max_model_len), model.get("custom_chat_template"))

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

    async def start(self, blueprint: Blueprint) -> str:
        with blueprint.here() as settings:
            return await self._stack.enter_async_context(serving(Gateway(settings, blueprint.engine)))

    async def live(self) -> None:
        """The call fails when the actor dies, and never ends otherwise."""
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def gateway_actors(blueprint: Blueprint, count: int, patience: float) -> AsyncIterator[GatewaySessions]:
    with blueprint.here() as settings:
        text = await asyncio.to_thread(check_model, settings)
    placed = Counter[str]()
    async with GatewayPool(settings, lambda: _launch(blueprint, placed), count, text, patience) as pool:
        yield pool.sessions


@contextlib.asynccontextmanager
async def _launch(blueprint: Blueprint, placed: Counter[str]) -> AsyncIterator[Running]:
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
        yield Running(await _start(remote, blueprint), ended)
    finally:
        await remote.close()


async def _start(remote: Remote, blueprint: Blueprint) -> str:
    try:
        async with asyncio.timeout(START_TIMEOUT):
            await remote.load(f"{__name__}:GatewayActor")
            return str(await remote.call("start", blueprint))
    except TimeoutError:
        late = f"no gateway started on Ray node {remote.node.address} within {START_TIMEOUT} s"
        raise Fault(Kind.WORKER_DIED, late) from None
