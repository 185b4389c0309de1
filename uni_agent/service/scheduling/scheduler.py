"""Tells each endpoint's policy what its rollouts do, and passes the policy's decisions on to the executor."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import aiohttp
import orjson

from uni_agent.service import events
from uni_agent.service.item import Decision, Item
from uni_agent.service.mode import Endpoints
from uni_agent.service.scheduling.endpoint import ScheduledEndpoint
from uni_agent.service.scheduling.history import Average
from uni_agent.service.scheduling.policy import Policy
from uni_agent.service.scheduling.replica import Entry, State

BYTES_PER_TOKEN = 3  # on the high side, so that a part which is not shared is not taken for one that is
MIN_DELAY, IDLE_DELAY = 0.005, 0.25  # between decisions: after an event, and with none
MAX_ENDPOINTS = 256  # that are remembered; rows may name their own


@dataclass
class _Scheduled:
    entry: Entry
    policy: Policy
    endpoint: ScheduledEndpoint
    may_start: asyncio.Future[None]
    sticky_key: str


class Scheduler:
    def __init__(
        self,
        endpoints: Endpoints,
        cache_tokens: int | None,
        send: Callable[[str, Decision], None],
        publish: events.Publish,
    ) -> None:
        self._source = endpoints
        self._cache_tokens = cache_tokens
        self._send = send
        self._publish = publish
        self._endpoints: dict[str, ScheduledEndpoint] = {}
        self._scheduled: dict[str | None, _Scheduled] = {}
        self._direct_tokens = Average(16_000, 64)  # the context of an agent whose turns we do not see
        self._timer: asyncio.TimerHandle | None = None
        self._delay = MIN_DELAY
        self._soon = False  # whether the timer is set to `_delay`
        self._client = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10))

    async def aclose(self) -> None:
        if self._timer:
            self._timer.cancel()
        for endpoint in self._endpoints.values():
            endpoint.poll_if_due(self._client, now=True)  # for the last hit counts
        polls = [endpoint.polling for endpoint in self._endpoints.values() if endpoint.polling]
        wanted = [endpoint.polling for endpoint in self._endpoints.values() if endpoint.polling and endpoint.policy]
        try:
            if wanted:
                await asyncio.wait(wanted, timeout=1)
        finally:
            for poll in polls:
                poll.cancel()
            await asyncio.gather(*polls, return_exceptions=True)
            await self._client.close()

    @contextlib.asynccontextmanager
    async def attempt(self, item: Item, rank: float) -> AsyncIterator[bool]:
        """Entered when the attempt's sandbox may start. Yields whether its agent must then wait to be admitted."""
        endpoint = await self._endpoint_of(item)
        if not endpoint or not endpoint.policy:
            yield False
            return
        entry, may_start = self._new_entry(item, rank), asyncio.get_running_loop().create_future()
        self._scheduled[entry.id] = _Scheduled(entry, endpoint.policy, endpoint, may_start, item.uid)
        endpoint.policy.add(entry)
        self._decide_soon()
        try:
            await may_start
            yield True
        finally:
            self._release(entry.id)

    def on_event(self, event: events.Event) -> None:
        if not (scheduled := self._scheduled.get(event.id)):
            return
        entry, policy, now = scheduled.entry, scheduled.policy, time.monotonic()
        match event:
            case events.Phase("ready"):
                policy.ready(entry, now)
            case events.Phase("held" | "model"):
                policy.wants_model(entry, now)
            case events.Replied(usage, main=False):
                policy.replied_aside(entry, usage.prompt_tokens + usage.completion_tokens)
            case events.Replied(usage) if not usage.prompt_tokens:
                policy.replied_without_usage(entry)
            case events.Replied(usage):
                policy.replied(entry, usage.prompt_tokens, usage.completion_tokens)
            case events.Phase("tools"):
                policy.runs_tools(entry, now)
            case events.Phase("grading"):
                self._release(entry.id)
        self._decide_soon()

    def note_direct_agent(self, mean_prompt_tokens: float) -> None:
        self._direct_tokens.add(mean_prompt_tokens)

    async def _endpoint_of(self, item: Item) -> ScheduledEndpoint | None:
        config = item.config
        if self._cache_tokens == 0 or item.saved or not config.make_agent().needs_model:
            return None
        name = config.endpoint.base_url if config.endpoint else ""
        if not (endpoint := self._endpoints.get(name)):
            if len(self._endpoints) >= MAX_ENDPOINTS:
                return None
            servers = functools.partial(self._source.servers, config.endpoint)
            endpoint = self._endpoints[name] = ScheduledEndpoint(servers, self._cache_tokens, self._publish)
        endpoint.poll_if_due(self._client)
        await endpoint.first_poll.wait()
        return endpoint

    def _new_entry(self, item: Item, rank: float) -> Entry:
        config = item.config
        system = orjson.dumps([each for each in config.messages if each["role"] in ("system", "developer")])
        prompt, direct = orjson.dumps(config.messages), config.make_agent().is_direct(config.sandbox)
        prefix = config.task_name, config.agent.name, hash(system)
        sizes = len(system) // BYTES_PER_TOKEN, (len(prompt) - len(system)) // BYTES_PER_TOKEN
        own = int(self._direct_tokens.value) if direct else 0
        return Entry(item.log_id, (prefix, hash(prompt)), prefix, *sizes, rank, item.max_held, not direct, own)

    def _release(self, rollout_id: str) -> None:
        if scheduled := self._scheduled.pop(rollout_id, None):
            scheduled.policy.remove(scheduled.entry, time.monotonic())
            self._decide_soon()

    def _decide_soon(self) -> None:
        if not self._soon:
            if self._timer:
                self._timer.cancel()
            self._soon, self._timer = True, asyncio.get_running_loop().call_later(self._delay, self._decide)

    def _decide(self) -> None:
        """Its cost grows with the rollouts in flight, so it is spaced out to take a twentieth of the time at most."""
        began = time.thread_time()
        for endpoint in self._endpoints.values():
            if endpoint.policy and endpoint.policy.entries:
                endpoint.poll_if_due(self._client)
                for entry in endpoint.policy.decide(time.monotonic()):
                    self._carry_out(self._scheduled[entry.id])
        self._soon, self._delay = False, max(MIN_DELAY, 20 * (time.thread_time() - began))
        if self._scheduled:
            self._timer = asyncio.get_running_loop().call_later(max(IDLE_DELAY, self._delay), self._decide)

    def _carry_out(self, scheduled: _Scheduled) -> None:
        entry = scheduled.entry
        if entry.state is State.STARTING:
            if not scheduled.may_start.done():
                scheduled.may_start.set_result(None)
        else:
            assert entry.replica
            place = entry.replica.name if scheduled.endpoint.we_place else scheduled.sticky_key
            self._send(entry.id, Decision(entry.state is State.ADMITTED, place))
