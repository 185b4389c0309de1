"""What the scheduler knows of one endpoint: its replicas, their caches, and whether they are up."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable

import aiohttp

from uni_agent.service.events import CacheHits, Publish
from uni_agent.service.scheduling.engines import CacheReport, Servers, read_cache
from uni_agent.service.scheduling.policy import Policy
from uni_agent.service.scheduling.replica import Replica

log = logging.getLogger("uni_agent")
POLL_INTERVAL = 5
FIRST_POLL_WAIT = 2  # seconds; if no size is known by then, rollouts start unscheduled until one is
FAILED_POLLS = 2  # in a row, after which a replica gets no rollouts
BALANCED_SHARE = 0.8  # the share of their caches that can be counted on when another balancer spreads the rollouts


class ScheduledEndpoint:
    """`policy` is None for as long as the size of the cache is unknown."""

    def __init__(self, servers: Callable[[], Awaitable[Servers]], cache_tokens: int | None, publish: Publish) -> None:
        self.policy: Policy | None = None
        self.we_place = True
        self.first_poll = asyncio.Event()  # set when the servers have first answered, or have had time to
        self._servers = servers
        self._urls: tuple[str, ...] = ()
        self._cache_tokens = cache_tokens
        self._publish = publish
        self._reports: dict[str, CacheReport] = {}  # the last from each server
        self._failures = Counter[str]()
        self._next_poll = 0.0
        self.polling: asyncio.Task[None] | None = None

    def poll_if_due(self, client: aiohttp.ClientSession, *, now: bool = False) -> None:
        due = time.monotonic() >= self._next_poll or (now and self.policy)
        if due and (not self.polling or self.polling.done()):
            self.polling = asyncio.create_task(self._poll(client))

    async def _poll(self, client: aiohttp.ClientSession) -> None:
        """A server that is slow to answer does not keep the others, or a size that was given, from being used."""

        async def read(url: str) -> None:
            self._take(url, await read_cache(client, url, servers.credentials, servers.proxy))

        timer = asyncio.get_running_loop().call_later(FIRST_POLL_WAIT, self._use_reports)
        try:
            servers = await self._servers()
            self._urls, self.we_place = servers.urls, servers.we_place
            await asyncio.gather(*map(read, servers.urls))
            self._use_reports()
        finally:
            timer.cancel()
            self._next_poll = time.monotonic() + POLL_INTERVAL
            self.first_poll.set()
        if servers.urls and not self.policy and not any(self._failures.values()):
            self._next_poll = math.inf  # a hosted API, which has answered that it has no such pages

    def _use_reports(self) -> None:
        sizes = {url: self._cache_tokens or self._reports.get(url, CacheReport()).tokens for url in self._urls}
        if known := [size for size in sizes.values() if size]:
            self._update({url: size or min(known) for url, size in sizes.items()})
        self.first_poll.set()

    def _take(self, url: str, report: CacheReport | None) -> None:
        self._failures[url] = 0 if report else self._failures[url] + 1
        if report:
            before, self._reports[url] = self._reports.get(url), report
            if before and report.queries > before.queries:
                self._publish(CacheHits(report.hits - before.hits, report.queries - before.queries))

    def _update(self, sizes: dict[str, int]) -> None:
        up = {url: url in self._reports and self._failures[url] < FAILED_POLLS for url in sizes}
        if not self.policy:
            self.policy = Policy([])
            log.info("Scheduling by the KV cache: %s tokens", " + ".join(f"{size:,}" for size in sizes.values()))
        if not self.we_place:
            sizes, up = {"": int(sum(sizes.values()) * (BALANCED_SHARE if len(sizes) > 1 else 1))}, {"": True}
        replicas = {replica.name: replica for replica in self.policy.replicas}
        for name, size in sizes.items():
            replica = replicas.setdefault(name, Replica(name, size))
            replica.capacity, replica.up = size, up[name]
        self.policy.replicas = list(replicas.values())
