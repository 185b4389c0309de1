"""The agent's part of an attempt: it works in a prepared sandbox, against one endpoint, under its time limit."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from uni_agent.agents import Agent, Episode
from uni_agent.config import RolloutConfig
from uni_agent.errors import Wrecked
from uni_agent.model import Clock, Endpoint, ModelLink, ModelPool
from uni_agent.model.supervisor import Supervisor
from uni_agent.results.record import Stop
from uni_agent.results.recorder import Recorder
from uni_agent.sandbox import Sandbox


@dataclass(frozen=True)
class EpisodeResult:
    stop: Stop
    wreck: Wrecked | None = None  # how the agent ruined its own work, if it did
    answer: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's chat form, as are the tools
    tools: list[dict[str, Any]] = field(default_factory=list)


async def run_episode(
    config: RolloutConfig,
    agent: Agent[Any],
    solve: Callable[[Sandbox], Awaitable[None]],
    sandbox: Sandbox,
    *,
    endpoint: Endpoint | None,
    pool: ModelPool,
    supervisor: Supervisor,
    recorder: Recorder,
) -> EpisodeResult:
    """Raises a Fault for a failure that is not the agent's doing."""
    clock = Clock()
    link = ModelLink(pool, endpoint, config.agent.model, clock, recorder.log, supervisor) if endpoint else None
    recorder.keep_secret(endpoint.api_key if endpoint else None)
    for message in config.messages:
        recorder.message(message["role"], message.get("content"))
    episode = Episode(sandbox, config.messages, config.raw_prompt, link, recorder, solve)
    stop = Stop.RUN_TIMEOUT
    try:
        async with clock.limit(config.run_timeout):
            stop = await agent.run(episode)
    except Wrecked as wreck:
        return EpisodeResult(Stop.WRECKED, wreck)
    return EpisodeResult(Stop(stop))
