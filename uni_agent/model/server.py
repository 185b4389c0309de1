"""What is known about the server behind an endpoint: what it says of itself, and what its refusals have shown."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from uni_agent.model.dialects import Dialect, Json
from uni_agent.model.dialects.base import count

CONTEXT_KEYS = ("max_model_len", "context_length", "context_window", "max_context_length", "max_input_tokens")
RECHECK_AFTER = 30  # seconds after which a server that could not use tools is asked again; it may have been restarted
HELLO = [{"role": "user", "content": "Hello."}]
SHELL_TOOL = {
    "type": "function",
    "function": {
        "name": "shell",
        "description": "Run a bash command.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}
DROPS_TOOLS = (
    "the server's chat template drops the tools, so the model never sees them. "
    "Serve a model that supports tools, or give the server a --chat-template that does"
)
NO_PARSER = (
    "the server has no tool parser for this model, so the model's calls come back as text. Start it with "
    "--tool-call-parser (vLLM also needs --enable-auto-tool-choice)"
)

# Asks the server at a path that is relative to its API's, with a JSON body or none. Gives the JSON of a 200, and None
# for any other final answer. Raises ConnectionError if there was none.
Fetch = Callable[[str, Json | None], Awaitable[Any]]


@dataclass
class Quirks:
    """What a server's refusals have shown about one of its routes."""

    cap_key: str | None = None
    most_output: int | None = None
    refused: dict[str, str] = field(default_factory=dict)  # settings, each with the server's words


class Server:
    """One is shared by all attempts in a process that use the same URL and model. Asking it generates no tokens."""

    def __init__(self, model: str | None, is_gateway: bool = False) -> None:
        self.model = model  # the run's, or else the only one that is served
        self.is_gateway = is_gateway  # our own, which fits requests itself and has checked its template
        self.context: int | None = None
        self.lists_models = False
        self.self_hosted = False  # a request costs nothing
        self.thinks = True  # it accepts Anthropic's `thinking`
        self.tools_problem: str | None = None
        self.sees_tools = is_gateway  # known to put the tools into the prompt
        self.has_called = is_gateway  # it has delivered a tool call
        self._quirks: dict[str, Quirks] = {}
        self._asking: asyncio.Task[None] | None = None
        self._good_until = math.inf if is_gateway else -math.inf

    @property
    def known(self) -> bool:
        return time.monotonic() < self._good_until

    def quirks(self, dialect: Dialect) -> Quirks:
        return self._quirks.get(dialect.route) or self._quirks.setdefault(dialect.route, Quirks())

    async def ask(self, fetch: Fetch) -> None:
        """Ask the server about itself, once for all who wait."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask(fetch))
        await asyncio.shield(self._asking)

    def close(self) -> None:
        if self._asking:
            self._asking.cancel()

    async def _ask(self, fetch: Fetch) -> None:
        self.tools_problem, began = None, time.monotonic()
        try:
            card = self._read_models(await fetch("models", None))
            if card.get("owned_by") == "sglang":
                await self._ask_parsers(fetch)
            if card.get("owned_by") in ("vllm", "sglang") and "max_model_len" in card:
                await self._ask_template(fetch)
        except ConnectionError:  # requests wait for this, so a route that hangs is tried only rarely
            self._good_until = time.monotonic() + max(RECHECK_AFTER, 100 * (time.monotonic() - began))
        else:
            self._good_until = time.monotonic() + RECHECK_AFTER if self.tools_problem else math.inf

    def _read_models(self, listing: Any) -> Json:
        """The model's entry in the answer to GET /models."""
        cards = listing.get("data") if isinstance(listing, dict) else None
        cards = [card for card in cards if isinstance(card, dict)] if isinstance(cards, list) else []
        self.lists_models = bool(cards)
        bases = [card for card in cards if not card.get("parent")]  # the others are LoRA adapters
        only = bases[0] if len(bases) == 1 else {}
        if not self.model and isinstance(only.get("id"), str):
            self.model = only["id"]
        card = next((card for card in cards if card.get("id") == self.model and not card.get("parent")), only)
        self.context = next(filter(None, (count(card.get(key)) for key in CONTEXT_KEYS)), None)
        self.self_hosted = "max_model_len" in card
        return card

    async def _ask_parsers(self, fetch: Fetch) -> None:
        info = await fetch("../model_info", None)
        if isinstance(info, dict):
            self.thinks = bool(info.get("reasoning_parser", True))
            self.tools_problem = None if info.get("tool_call_parser", True) else NO_PARSER

    async def _ask_template(self, fetch: Fetch) -> None:
        """A prompt that is no longer with a tool than without it does not hold the tool."""
        lengths = []
        for tools in ({}, {"tools": [SHELL_TOOL]}):
            answer = await fetch("../tokenize", {"model": self.model, "messages": HELLO, **tools})
            lengths.append(count(answer.get("count")) if isinstance(answer, dict) else 0)
        if all(lengths):
            self.sees_tools = lengths[1] > lengths[0]
            self.tools_problem = self.tools_problem if self.sees_tools else DROPS_TOOLS
