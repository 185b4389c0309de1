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
FAILED_POLLS = 2  # in a row, after which a replica gets no rollouts
UNEVEN = 0.8  # the share of their caches that can be counted on when another balancer spreads the rollouts


class ScheduledEndpoint:
    """`policy` is None for as long as the size of the cache is unknown."""

    def __init__(self, servers: Callable[[], Awaitable[Servers]], cache_tokens: int | None, publish: Publish) -> None:
        self.policy: Policy | None = None
        self.we_place = True
        self.first_used = time.monotonic()
        self._servers = servers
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
        servers = await self._servers()
        reports = await asyncio.gather(*(read_cache(client, url, servers.key) for url in servers.urls))
        for url, report in zip(servers.urls, reports, strict=True):
            self._take(url, report)
        self._next_poll, self.we_place = time.monotonic() + POLL_INTERVAL, servers.we_place
        sizes = {url: self._cache_tokens or self._reports.get(url, CacheReport()).tokens for url in servers.urls}
        if known := [size for size in sizes.values() if size]:
            self._update({url: size or min(known) for url, size in sizes.items()})
        elif reports and all(reports) and not self.policy:
            self._next_poll = math.inf  # a hosted API, which has answered that it has no such pages

    def _take(self, url: str, report: CacheReport | None) -> None:
        self._failures[url] = 0 if report else self._failures[url] + (1 if self.policy else FAILED_POLLS)
        if report:
            before, self._reports[url] = self._reports.get(url), report
            if before and report.queries > before.queries:
                self._publish(CacheHits(report.hits - before.hits, report.queries - before.queries))

    def _update(self, sizes: dict[str, int]) -> None:
        up = {url: self._failures[url] < FAILED_POLLS for url in sizes}
        if not self.policy:
            self.policy = Policy([])
            log.info("Scheduling by the KV cache: %s tokens", " + ".join(f"{size:,}" for size in sizes.values()))
        if not self.we_place:
            sizes, up = {"": int(sum(sizes.values()) * (UNEVEN if len(sizes) > 1 else 1))}, {"": True}
        replicas = {replica.name: replica for replica in self.policy.replicas}
        for name, size in sizes.items():
            replica = replicas.setdefault(name, Replica(name, size))
            replica.capacity, replica.up = size, up[name]
        self.policy.replicas = list(replicas.values())
