"""Follows the requests of an agent that builds them itself, and picks out its main conversation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from uni_agent.model.dialects import Dialect, Ending, Json, Reply
from uni_agent.model.dialects.base import MISSHAPEN

Keep = Callable[[list[Json], list[Json]], None]  # takes the main conversation's messages and tools

SUB_AGENT_HEADERS = ("x-claude-code-agent-id", "x-openai-subagent")
SUB_AGENT_TOOLS = ("Agent", "Task")  # while one of these runs, the agent itself is at work and not a command of its
MAIN = ""


@dataclass(frozen=True)
class Asked:
    """One request, and its place among the others."""

    messages: list[Json]
    tools: list[Json]
    thread: str | None  # MAIN, a sub-agent's id, or None for a request that belongs to no conversation we follow
    aside: bool  # it may come from a command that the model ran, and not from the agent's loop


class Conversations:
    """The main conversation is the first that offers tools. A later request continues it if it answers its calls or
    has its system prompt, unless it is a sub-agent's or asks for a summary to compact with."""

    def __init__(self, keep: Keep) -> None:
        self.last_text = ""  # of the main conversation's replies
        self.has_called = False  # the agent has been given a tool call to run
        self.is_compaction: Callable[[list[Json], Mapping[str, str]], bool] = lambda _messages, _headers: False
        self._keep = keep
        self._main: tuple[object, bool] | None = None  # its system prompt, and whether it offers tools
        self._running: dict[str, set[str]] = {}  # by thread, the ids of calls whose results have not come back

    def asked(self, dialect: Dialect, body: Json, headers: Mapping[str, str]) -> Asked:
        try:
            messages, tools = dialect.conversation(body)
            system = messages[0]["content"] if messages[0]["role"] in ("system", "developer") else None
            answers = {each.get("tool_call_id") for each in messages} & self._running.get(MAIN, set())
            compacts = self.is_compaction(messages, headers)
        except MISSHAPEN:
            return Asked([], [], None, self.has_called)
        thread = next((headers[name] for name in SUB_AGENT_HEADERS if headers.get(name)), None)
        follows = bool(answers) or (self._main is not None and system == self._main[0])
        if follows and (compacts or not thread):
            self._running.pop(MAIN, None)
        if thread:
            self._running.pop(thread, None)
        elif not compacts and self._is_main(follows, bool(tools)):
            if self._main is None:  # in case no reply ever comes
                self._keep(messages, tools)
            self._main, thread = (system, bool(tools)), MAIN
        own = follows or thread is not None or not self.has_called
        return Asked(messages, tools, thread, not own or (thread != MAIN and any(self._running.values())))

    def _is_main(self, follows: bool, has_tools: bool) -> bool:
        if self._main is None or (has_tools and not self._main[1]):
            return True
        return follows and has_tools == self._main[1]

    def answered(self, asked: Asked, reply: Reply) -> None:
        calls = reply.calls if reply.ending is Ending.GOOD else []
        if asked.thread is None:
            return
        self.has_called |= bool(calls)
        if running := {call.id for call in calls if call.name not in SUB_AGENT_TOOLS}:
            self._running[asked.thread] = running
        if asked.thread == MAIN:
            self._running = {MAIN: running}
            self.last_text = reply.text if reply.text.strip() else self.last_text
            self._keep([*asked.messages, reply.message], asked.tools)
