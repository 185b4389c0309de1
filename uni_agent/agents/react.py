"""ReAct: the model calls tools, and reads their results, until it submits or a budget ends."""

from __future__ import annotations

import time

from pydantic import Field

from uni_agent.agents.base import Agent, AgentConfig, Episode
from uni_agent.agents.chat import Chat, Reply
from uni_agent.model import Refused
from uni_agent.results.record import Stop
from uni_agent.schema import Count, Seconds
from uni_agent.tools import Observation, Toolbox, ToolList


class ReactConfig(AgentConfig):
    max_steps: Count = 50
    tools: ToolList = Field(None, validate_default=True)
    action_timeout: Seconds | None = None
    timeout_budget: int = Field(3, ge=0)  # timed-out calls that are tolerated; the next ends the episode


class ReactAgent(Agent[ReactConfig]):
    Config = ReactConfig
    _timeouts = 0

    async def run(self, episode: Episode) -> Stop:
        async with Toolbox(self.config.tools, episode.sandbox, self.config.action_timeout) as tools:
            chat = Chat(episode.model, episode.messages, tools.schemas)
            for _ in range(self.config.max_steps):
                if (room := chat.room) is not None and room <= 0:
                    return Stop.MAX_TOKENS
                reply = await self._ask(episode, chat)
                if reply is None:
                    return Stop.CONTEXT
                if (room := chat.room) is not None and room < 0:
                    return Stop.MAX_TOKENS
                if not reply.calls:
                    return Stop.MAX_TOKENS if reply.cut_off else Stop.FINISHED
                if stop := await self._act(episode, chat, tools, reply):
                    return stop
            return Stop.MAX_STEPS

    async def _ask(self, episode: Episode, chat: Chat) -> Reply | None:
        """The model's reply, or None if the conversation no longer fits its context."""
        started = time.monotonic()
        try:
            reply = await chat.ask()
        except Refused as refusal:
            if not refusal.overflow:
                raise
            episode.recorder.log("context", refusal.message)
            return None
        episode.recorder.step(
            reply.text,
            reasoning=reply.reasoning,
            calls=reply.calls,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            seconds=time.monotonic() - started,
        )
        return reply

    async def _act(self, episode: Episode, chat: Chat, tools: Toolbox, reply: Reply) -> Stop | None:
        for call in reply.calls:
            started = time.monotonic()
            if problem := reply.malformed.get(call.id):
                seen = Observation(f"Error: the arguments of {call.name} were not used: {problem}. Call it again.")
            else:
                seen = await tools.call(call.name, call.arguments)
            episode.recorder.observe(call.id, seen.text, seconds=time.monotonic() - started)
            chat.add({"role": "tool", "tool_call_id": call.id, "content": seen.text})
            self._timeouts += seen.timed_out
            if seen.ends_episode:
                return Stop.SUBMITTED
            if self._timeouts > self.config.timeout_budget:
                return Stop.TIMEOUT_BUDGET
        return None
