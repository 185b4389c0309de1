"""The one path of every model call, whether it comes from ReAct, from a CLI or from a user's agent."""

from __future__ import annotations

import functools
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp

from uni_agent import jsontext
from uni_agent.errors import Fault, Kind
from uni_agent.model import tool_support
from uni_agent.model.clock import Clock
from uni_agent.model.conversation import Conversations, Keep
from uni_agent.model.dialects import BY_ROUTE, Ending, Reply
from uni_agent.model.dialects.base import amount
from uni_agent.model.endpoint import Endpoint, ModelConfig
from uni_agent.model.fitting import Fitter
from uni_agent.model.meter import Meter, Writing
from uni_agent.model.playback import Playback
from uni_agent.model.pool import ModelPool
from uni_agent.model.reading import Listener, Reading, read_body
from uni_agent.model.refusals import ContextFilled, Refused
from uni_agent.model.request import Request
from uni_agent.model.server import Quirks, Server
from uni_agent.model.supervisor import Supervisor
from uni_agent.model.transport import Post, Transport

T = TypeVar("T")

log = logging.getLogger("uni_agent")
MAX_REFITS = 16
LOST_CALL_RETRIES = 2  # after these the model is told, so that it cannot earn a new attempt by garbling its calls


@dataclass(frozen=True)
class Answer:
    """A response that has been read to its end, with the methods of aiohttp's."""

    body: bytes
    content_type: str = "application/json"
    status: int = 200

    async def read(self) -> bytes:
        return self.body

    async def text(self) -> str:
        return self.body.decode(errors="replace")

    async def json(self, **_: Any) -> Any:
        return jsontext.loads(self.body, None)


class ModelLink:
    """One attempt's way to its endpoint: admission, the agent's clock, retries, the check of each reply, the meter."""

    def __init__(
        self,
        pool: ModelPool,
        endpoint: Endpoint,
        config: ModelConfig,
        clock: Clock | None = None,
        log: Callable[[str, str], None] = lambda _event, _text: None,
        supervisor: Supervisor | None = None,
        keep: Keep = lambda _messages, _tools: None,
    ) -> None:
        self.endpoint = endpoint
        self.config = config
        self.clock = clock or Clock()
        self.meter = Meter(supervisor or Supervisor())
        self.conversations = Conversations(keep)
        self.log = log
        self._transport = Transport(pool, endpoint, config, self.clock, self.meter, log)
        self._fitter = Fitter(config.max_total_tokens)
        self._lost_calls = 0  # in a row

    async def post(
        self,
        route: str,
        body: bytes,
        consume: Callable[[Answer], Awaitable[T]],
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """POST to a route such as "chat/completions", and return what `consume` makes of the answer.

        Only a reply with a good ending comes back, or one that was cut off, less its tool calls. Any other raises a
        Fault, once the retries are used up.
        """
        dialect, parsed = BY_ROUTE.get(route), jsontext.loads_or_none(body)
        if not dialect or not isinstance(parsed, dict):
            return await consume(await self._transport.post(Post(route, body, headers or {}, _read_answer)))
        asked = self.conversations.asked(dialect, parsed, {})
        playback = Playback(dialect, bool(parsed.get("stream")))
        reply = await self.call(Request.of(dialect, parsed, headers), playback)
        self.conversations.answered(asked, reply)
        return await consume(Answer(playback.rest(reply), playback.content_type))

    async def count_tokens(self, route: str, body: bytes, headers: Mapping[str, str]) -> Answer:
        """Clients ask while a tool runs and can do without a count, so it is tried once, briefly, and never held."""
        return await self._transport.post_once(Post(route, body, headers, _read_answer))

    async def server(self, route: str, needs_tools: bool = False) -> Server:
        """What the server says of itself. With `needs_tools`, one that cannot use tools is a Fault."""
        server = self._transport.server
        if not server.known:
            with self.clock.paused():
                await server.ask(functools.partial(self._transport.fetch, route))
        if needs_tools and server.tools_problem:
            raise Fault(Kind.MODEL_TOOLS, f"{self.endpoint}: {server.tools_problem}")
        return server

    async def call(self, request: Request, listener: Listener | None = None) -> Reply:
        """The model's reply, whose ending is good, cut off, or a lost call. A full context raises a Refused whose
        `overflow` is set."""
        offers_tools = bool(request.settings.get("tools")) and not request.aside
        server = await self.server(request.dialect.route, offers_tools)
        sent, learned = self._fitter.fit(request, server), Quirks()
        for refits in range(MAX_REFITS + 1):
            try:
                reply = await self._send(sent, listener)
                break
            except Refused as refusal:
                tool_support.check_refusal(refusal)
                may_repeat = refits < MAX_REFITS and not (listener and listener.committed)
                if not may_repeat or not self._fitter.refit(sent, refusal, server, learned):
                    raise
                self.log("retry", f"{refusal}; sending it again with changed settings")
        if not request.aside:
            self._learn(server.quirks(request.dialect), learned)
            self._fitter.answered(sent, reply, server)
            if reply.refusal:
                self.meter.flag("refusal")
            if reply.unreadable_calls:
                self.meter.unreadable_calls += reply.unreadable_calls
                self.meter.flag("unreadable_call")
        unproven = offers_tools and not server.has_called
        if unproven and (problem := await tool_support.problem_shown_by(reply, sent, server, self._send)):
            raise Fault(Kind.MODEL_TOOLS, f"{self.endpoint}: {problem}")
        return reply

    async def _send(self, request: Request, listener: Listener | None = None) -> Reply:
        read = functools.partial(self._read, request, listener)
        post = Post(
            request.dialect.route, request.encode(), request.headers, read, _uncommitted(listener), request.aside
        )
        return await self._transport.post(post)

    async def _read(
        self,
        request: Request,
        listener: Listener | None,
        response: aiohttp.ClientResponse,
        on_token: Callable[[], None],
        writing: Writing,
    ) -> Reply:
        reply = await Reading(self.endpoint, request.dialect, on_token, listener).read(response)
        self.meter.add(reply.usage, main=request.main)
        if self.endpoint.direct:
            writing.reported(amount((reply.body.get("usage") or {}).get("writing_seconds")) or 0)
        elif reply.ending is Ending.GOOD and self._is_at_a_limit(request, reply):
            reply.ending = Ending.CUT_OFF
        self._lost_calls = self._lost_calls + 1 if reply.ending is Ending.LOST_CALL else 0
        ask_again = 0 < self._lost_calls <= min(LOST_CALL_RETRIES, self.config.max_retries) and _uncommitted(listener)()
        how = f"with '{reply.reason[:100]}'" if reply.reason else "without saying why"
        if reply.ending is Ending.CONTEXT_FULL:
            raise ContextFilled(self.endpoint)
        if reply.ending is Ending.FILTERED:
            raise Fault(Kind.CONTENT_FILTER, f"the content filter of {self.endpoint} ended a reply {how}")
        if reply.ending is Ending.BROKEN or ask_again:
            what = "a reply" if reply.text or reply.calls else "an empty reply"
            raise Fault(Kind.MODEL_SERVER, f"{self.endpoint} ended {what} {how}")
        return reply

    def _is_at_a_limit(self, request: Request, reply: Reply) -> bool:
        """Some servers say "tool_calls" or "stop" of a reply that was cut off."""
        usage, context = reply.usage, self._transport.server.context
        return usage.completion_tokens == request.cap or usage.prompt_tokens + usage.completion_tokens == context

    def _learn(self, quirks: Quirks, learned: Quirks) -> None:
        """The changed request has passed, so later ones are changed in the same way from the start."""
        quirks.cap_key = learned.cap_key or quirks.cap_key
        quirks.most_output = learned.most_output or quirks.most_output
        for key, said in learned.refused.items():
            if key not in quirks.refused:
                log.warning("%s refuses `%s`, so requests leave it out. It said: %s", self.endpoint, key, said)
            quirks.refused[key] = said


async def _read_answer(response: aiohttp.ClientResponse, *_: object) -> Answer:
    """For a route that gives no reply of the model."""
    return Answer(await read_body(response), response.content_type)


def _uncommitted(listener: Listener | None) -> Callable[[], bool]:
    return lambda: not (listener and listener.committed)
