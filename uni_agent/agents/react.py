"""ReAct: the model calls tools, and reads their results, until it submits or a budget ends."""

from __future__ import annotations

import time
from typing import Literal

from pydantic import Field

from uni_agent.agents.base import Agent, AgentConfig, Episode
from uni_agent.model import Refused
from uni_agent.model.chat import Chat
from uni_agent.model.dialects import DIALECTS, Call, Ending, Json, Reply
from uni_agent.model.dialects.base import CUT_OFF_NOTE, MAX_CUT_OFFS
from uni_agent.results.record import Stop
from uni_agent.results.recorder import ToolCall
from uni_agent.schema import Count, Seconds
from uni_agent.tools import Observation, Toolbox, ToolList

NOTES = {
    Ending.CUT_OFF: CUT_OFF_NOTE,
    Ending.LOST_CALL: "The tool call in your last reply could not be read, so nothing was run. Call the tool again.",
}
ONE_OF_SEVERAL = "A tool call in your last reply could not be read, so only the others were run. Make that call again."
NOT_ENDED = (
    "Error: the session has not ended, because another tool call in this reply could not be read and was not run. "
    "Make that call again, and then this one."
)


class ReactConfig(AgentConfig):
    wire: Literal["chat", "responses", "messages"] = "chat"
    """The API: OpenAI's Chat Completions, OpenAI's Responses, or Anthropic's Messages. The last uses prompt caching and
    a default output cap of 32,000 tokens."""
    max_steps: Count = 50
    """The maximum number of model turns."""
    tools: ToolList = Field(None, validate_default=True)
    """The tools, each as a mapping with a `name`. If unset, they are `str_replace_editor`, `stateful_shell` and
    `submit`."""
    action_timeout: Seconds | None = None
    """The time limit for any tool call, in seconds."""
    timeout_budget: int = Field(3, ge=0)
    """How many tool calls may time out. The next one ends the episode."""


class ReactAgent(Agent[ReactConfig]):
    Config = ReactConfig
    _timeouts = 0
    _cut_offs = 0  # in a row

    def wire(self) -> str:
        return self.config.wire

    async def run(self, episode: Episode) -> Stop:
        async with Toolbox(self.config.tools, episode.sandbox, self.config.action_timeout) as tools:
            kept = episode.recorder.conversation
            kept.replace(episode.messages, tools.schemas)
            chat = Chat(episode.model, DIALECTS[self.config.wire], episode.messages, tools.schemas, kept.extend)
            for _ in range(self.config.max_steps):
                if stop := await self._step(episode, chat, tools):
                    return stop
            return Stop.MAX_TOKENS if self._cut_offs else Stop.MAX_STEPS

    async def _step(self, episode: Episode, chat: Chat, tools: Toolbox) -> Stop | None:
        if (room := chat.room) is not None and room <= 0:
            return Stop.MAX_TOKENS
        reply = await self._ask(episode, chat)
        if reply is None:
            return Stop.MAX_TOKENS if self._cut_offs else Stop.CONTEXT
        self._cut_offs = self._cut_offs + 1 if reply.ending is Ending.CUT_OFF else 0
        if (room := chat.room) is not None and room < 0:
            return Stop.MAX_TOKENS
        if self._cut_offs >= MAX_CUT_OFFS and self.config.model.max_tokens_per_turn:
            return Stop.MAX_TOKENS
        if reply.ending is not Ending.GOOD or (reply.unreadable_calls and not reply.calls):
            _tell(episode, chat, reply)
            return None
        return await self._act(episode, chat, tools, reply) if reply.calls else Stop.FINISHED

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
            calls=[ToolCall(call.id, call.name, call.arguments) for call in reply.calls],
            prompt_tokens=reply.usage.prompt_tokens or None,
            completion_tokens=reply.usage.completion_tokens or None,
            seconds=time.monotonic() - started,
        )
        return reply

    async def _act(self, episode: Episode, chat: Chat, tools: Toolbox, reply: Reply) -> Stop | None:
        results = []
        incomplete = reply.unreadable_calls or any(call.problem for call in reply.calls)
        for call in reply.calls:
            started = time.monotonic()
            if call.problem:
                seen = Observation(f"Error: the arguments of {call.name} were not used: {call.problem}. Call it again.")
            else:
                seen = await tools.call(call.name, call.arguments)
            if seen.ends_episode and incomplete:  # the model would hand in work that it only thinks it has done
                seen = Observation(NOT_ENDED)
            episode.recorder.observe(call.id, seen.text, seconds=time.monotonic() - started)
            results.append(_result(call, seen.text))
            self._timeouts += seen.timed_out
            if seen.answer is not None:
                episode.recorder.answer = seen.answer
            if seen.ends_episode:
                return Stop.SUBMITTED
            if self._timeouts > self.config.timeout_budget:
                return Stop.TIMEOUT_BUDGET
        if reply.unreadable_calls:
            episode.recorder.message("user", ONE_OF_SEVERAL)
            results.append({"role": "user", "content": ONE_OF_SEVERAL})
        chat.add(results)
        return None


def _tell(episode: Episode, chat: Chat, reply: Reply) -> None:
    """Tell the model why nothing of its reply was run. Servers want a result for each call."""
    note = NOTES.get(reply.ending, NOTES[Ending.LOST_CALL])
    for call in reply.calls:
        episode.recorder.observe(call.id, f"Error: {note}")
    if not reply.calls:
        episode.recorder.message("user", note)
    chat.add([_result(call, f"Error: {note}") for call in reply.calls] or [{"role": "user", "content": note}])


def _result(call: Call, text: str) -> Json:
    return {"role": "tool", "tool_call_id": call.id, "content": text}
