"""The agent's part of an attempt: it works in a prepared sandbox, against one endpoint, under its time limit."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from uni_agent.agents import Agent, Episode
from uni_agent.config import RolloutConfig
from uni_agent.errors import Wrecked
from uni_agent.model import Clock, Endpoint, ModelLink, ModelPool, Refused
from uni_agent.model.meter import Meter
from uni_agent.model.supervisor import Supervisor
from uni_agent.results import layout
from uni_agent.results.record import Stop
from uni_agent.results.recorder import Recorder
from uni_agent.sandbox import Sandbox


@dataclass(frozen=True)
class EpisodeResult:
    stop: Stop
    wreck: Wrecked | None = None  # how the agent broke its sandbox or its work, if it did
    answer: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's chat form, as are the tools
    tools: list[dict[str, Any]] = field(default_factory=list)


async def run_episode(
    config: RolloutConfig,
    agent: Agent[Any],
    solve: Callable[[Sandbox], Awaitable[str | None]],
    sandbox: Sandbox,
    *,
    endpoint: Endpoint | None,
    pool: ModelPool,
    supervisor: Supervisor,
    recorder: Recorder,
) -> EpisodeResult:
    """Raises a Fault for a failure that is not the agent's doing."""
    clock, link, kept = Clock(wall=agent.config.clock == "wall"), None, recorder.conversation
    if endpoint:
        link = ModelLink(pool, endpoint, config.agent.model, clock, recorder.log, supervisor, kept.replace)
        for secret in endpoint.secrets():
            recorder.keep_secret(secret)
    for message in config.messages:
        recorder.message(message["role"], message.get("content"))
    stop, wreck = Stop.RUN_TIMEOUT, None
    try:
        async with clock.limit(config.run_timeout):
            stop = await agent.run(Episode(sandbox, config.messages, config.raw_prompt, link, recorder, solve))
    except Wrecked as error:
        stop, wreck = Stop.WRECKED, error
        recorder.record.flags.insert(0, error.flag)
    except Refused as refusal:
        if not refusal.overflow:
            raise
        stop = Stop.CONTEXT  # for a user's agent, which need not catch it
    finally:
        if link:
            _record_meter(link.meter, recorder)
    if kept.is_empty:  # no model was asked
        kept.replace(config.messages, [])
    if answer := recorder.answer or ("" if recorder.record.steps or not link else link.conversations.last_text):
        recorder.save(layout.ANSWER, recorder.redact(answer).encode(errors="replace"))
    conversation = kept.value()
    return EpisodeResult(Stop(stop), wreck, recorder.redact(answer), conversation.messages, conversation.tools)


def _record_meter(meter: Meter, recorder: Recorder) -> None:
    """The meter has seen every reply, so its counts replace those that the agent reported."""
    record = recorder.record
    if meter.usage.prompt_tokens or meter.usage.completion_tokens:
        record.prompt_tokens, record.completion_tokens = meter.usage.prompt_tokens, meter.usage.completion_tokens
    recorder.add_time("held", meter.held)
    recorder.add_time("queued", meter.queued)
    # The agent's steps have counted both kinds of waiting as model time.
    recorder.add_time("model", -min(meter.held + meter.queued, record.seconds.get("model", 0)))
    record.flags += meter.flags
    record.unreadable_calls = meter.unreadable_calls
