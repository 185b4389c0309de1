"""A conversation that we build ourselves, on any wire format."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import orjson

from uni_agent.model.dialects import Dialect, Json, Reply
from uni_agent.model.link import ModelLink
from uni_agent.model.request import Request

BYTES_PER_TOKEN = 4
# With more room than this we send no cap of our own: hosted APIs refuse one above their output limit.
LITTLE_ROOM = 8192
TOOL_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)


class Chat:
    """Messages are given in OpenAI's chat form. Each is serialised once, however long the conversation grows.

    `keep` gets, as JSON in the chat form, the messages that each step adds to the first ones.
    """

    def __init__(
        self,
        link: ModelLink,
        dialect: Dialect,
        messages: list[Json],
        tools: list[Json],
        keep: Callable[[list[bytes]], None] = lambda _: None,
    ) -> None:
        self._link = link
        self._dialect = dialect
        self._keep = keep
        self._tools = tools
        config, name = link.config, link.endpoint.model_name
        system = [message for message in messages if message["role"] in ("system", "developer")]
        body = ({"model": name} if name else {}) | dialect.settings(system, tools) | config.sampling()
        body |= {} if config.extra_body.get("stream") is False else dialect.streaming
        body |= {key: value for key, value in config.extra_body.items() if key != dialect.history_key}
        self._template = Request.of(dialect, body)
        self._earlier = bytearray()  # the history but for its last entry, each entry followed by a comma
        self._latest = b""
        self._unkept: list[bytes] = []
        self._last_item: Json = {}
        self._extend(dialect.items(messages))
        self._counted_size = -len(orjson.dumps(body))
        self._counted_tokens = 0

    @property
    def room(self) -> int | None:
        """Tokens left of `max_total_tokens`: by the endpoint's count, and an estimate for what came since."""
        if (budget := self._link.config.max_total_tokens) is None:
            return None
        return budget - self._counted_tokens - (self._size - self._counted_size) // BYTES_PER_TOKEN

    @property
    def _size(self) -> int:
        return len(self._earlier) + len(self._latest)

    def add(self, messages: list[Json]) -> None:
        """All that the model is to see next, such as the results of its calls."""
        self._add(messages, self._dialect.items(messages))

    async def ask(self) -> Reply:
        template, dialect, room = self._template, self._dialect, self.room
        cap = template.cap or self._link.config.max_tokens_per_turn or dialect.default_cap
        if room is not None and room < (cap or LITTLE_ROOM):
            cap = room
        marked = self._last_item and dialect.cached(self._last_item)
        history = self._earlier, self._latest if marked is self._last_item else orjson.dumps(marked)
        reply = await self._link.call(Request(dialect, template.settings, history, self._size, cap, template.cap_key))
        garbled = garbled_names(reply, self._tools)
        message, items = reply.message, dialect.echo(reply)
        self._add(*renamed([[message], items], garbled) if garbled else ([message], items))
        self._keep(self._unkept)
        self._unkept = []
        if reply.usage.prompt_tokens:
            self._counted_size = self._size
            self._counted_tokens = reply.usage.prompt_tokens + reply.usage.completion_tokens
        return reply

    def _add(self, messages: list[Json], items: list[Json]) -> None:
        serialised = self._extend(items)
        self._unkept += serialised if items == messages else map(orjson.dumps, messages)

    def _extend(self, items: list[Json]) -> list[bytes]:
        serialised = list(map(orjson.dumps, items))
        for entry in serialised:
            self._earlier += self._latest and self._latest + b","
            self._latest = entry
        self._last_item = items[-1] if items else self._last_item
        return serialised


def garbled_names(reply: Reply, tools: list[Json]) -> set[str]:
    """The names in the reply's calls that are neither valid nor offered."""
    invalid = {call.name for call in reply.calls if not TOOL_NAME.fullmatch(call.name)}
    return invalid and invalid - {(tool.get("function") or tool).get("name") for tool in tools}


def renamed(value: Any, names: set[str]) -> Any:
    """Hosted APIs refuse a history that holds an invalid tool name, so a model could earn an `error` with one."""
    if isinstance(value, list):
        return [renamed(each, names) for each in value]
    if not isinstance(value, dict):
        return value
    copy = {key: renamed(each, names) for key, each in value.items()}
    return copy | ({"name": "invalid_name"} if str(value.get("name")) in names else {})
