"""One attempt's HTTP requests to its endpoint. Each failure is retried, waited out, or given its kind."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import urljoin, urlsplit

import aiohttp
import orjson

from uni_agent import jsontext
from uni_agent.errors import Fault, Kind
from uni_agent.model.clock import Clock
from uni_agent.model.dialects import Json
from uni_agent.model.endpoint import Endpoint, ModelConfig
from uni_agent.model.gate import EndpointChange
from uni_agent.model.meter import Meter, Writing
from uni_agent.model.pool import ModelPool
from uni_agent.model.reading import read_body
from uni_agent.model.refusals import Refused, retry_after
from uni_agent.retries import backoff
from uni_agent.timeouts import Timeout

T = TypeVar("T")

ASK_TIMEOUT = 10  # for a question to the server about itself
PROBE_TIMEOUT = 60
MAX_REFUSAL = 65536


@dataclass(slots=True)
class Post(Generic[T]):
    route: str
    body: bytes
    headers: Mapping[str, str]
    # Reads a 200. It calls its second argument whenever tokens arrive.
    read: Callable[[aiohttp.ClientResponse, Callable[[], None], Writing], Awaitable[T]]
    may_repeat: Callable[[], bool] = lambda: True
    aside: bool = False  # the agent's clock runs on meanwhile


class Transport:
    def __init__(
        self,
        pool: ModelPool,
        endpoint: Endpoint,
        config: ModelConfig,
        clock: Clock,
        meter: Meter,
        log: Callable[[str, str], None],
    ) -> None:
        self._pool = pool
        self._endpoint = endpoint
        self._config = config
        self._clock = clock
        self._meter = meter
        self._log = log
        self._gate = pool.gate(endpoint)
        self._urls: dict[str, str] = {}  # by route
        self.server = pool.server(endpoint)

    async def post(self, post: Post[T]) -> T:
        """The request is sent again if it fails in a way that may pass. That time is not the agent's."""
        started, held, writing = self._clock.now(), self._meter.held, Writing(self._clock)
        try:
            with contextlib.nullcontext() if post.aside else self._clock.paused():
                # A held turn waits outside the gate, where it would take the place of one that may go on.
                async with contextlib.nullcontext() if post.aside else self._meter.supervisor.turn():
                    self._meter.held += self._clock.now() - started
                    return await self._post_until_answered(post, writing)
        finally:
            waited = self._clock.now() - started - (self._meter.held - held) - writing.seconds
            self._meter.queued += max(waited, 0)

    async def post_once(self, post: Post[T]) -> T:
        return await self._send(post, Writing(self._clock), ASK_TIMEOUT)

    async def _post_until_answered(self, post: Post[T], writing: Writing) -> T:
        failures, failing_since, spare = 0, math.inf, 1
        while True:
            await self._gate.enter()
            try:
                return await self._admitted(post, writing)
            except Fault as fault:
                filtered = fault.kind is Kind.CONTENT_FILTER and not isinstance(
                    fault, Refused
                )  # another sample may pass
                if not (fault.policy.retry or filtered) or not post.may_repeat():
                    raise
                failure = fault
            finally:
                self._gate.leave()
            failures, failing_since = failures + 1, min(failing_since, time.monotonic())
            spent = failures > self._retries(failure)
            if (spent or self._gate.starved) and await self._was_outage(post.route, failure, failing_since):
                failures, failing_since = 0, math.inf
            elif spent and spare and self._is_unavailable(failure):
                spare = 0  # the endpoint may have come back between this failure and the test
            elif spent:
                raise failure
            else:
                await self._back_off(failure, failures)

    async def _admitted(self, post: Post[T], writing: Writing) -> T:
        wall, held_since = self._clock.wall and not post.aside, self._clock.now()
        async with self._meter.supervisor.request(self._clock):
            self._meter.held += writing.begin() - held_since
            try:
                with self._clock.running() if wall else contextlib.nullcontext():
                    return await self._send(post, writing, self._config.request_timeout)
            except Fault:
                writing.refund(wall)
                raise

    async def _send(self, post: Post[T], writing: Writing, patience: float) -> T:
        endpoint = self._endpoint
        url = self._urls.get(post.route) or self._urls.setdefault(post.route, endpoint.url(post.route))
        headers = endpoint.headers(post.route, post.headers)

        def on_token() -> None:
            silence.restart(patience)
            writing.token()

        try:
            async with (
                Timeout(patience) as silence,
                await self._pool.send(endpoint, url, post.body, headers) as response,
            ):
                if response.status != 200:
                    raise Refused(
                        endpoint, response.status, await _read_refusal(response), retry_after(response.headers)
                    )
                result = await post.read(response, on_token, writing)
        except (aiohttp.ClientError, TimeoutError) as error:
            why = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error).partition("?")[0]
            why = endpoint.redact(why.encode(errors="replace")).decode()
            why = f"it sent no token for {patience:g} s (agent.model.request_timeout)" if silence.expired() else why
            raise Fault(Kind.MODEL_CONNECTION, f"cannot reach {endpoint}: {why or 'it did not answer'}") from None
        if not self._pool.proven:
            self._pool.proven = True
            self._pool.report(EndpointChange(self._gate.name, "answered"))
        self._gate.succeeded()
        return result

    async def fetch(self, route: str, path: str, body: Json | None) -> Any:
        """A question to the server about itself, next to `route`: see `server.Fetch`."""
        endpoint = self._endpoint
        parts = urlsplit(endpoint.url(route))
        url = parts._replace(path=urljoin(parts.path.removesuffix(route), path)).geturl()
        data = None if body is None else orjson.dumps(body)
        try:
            async with (
                Timeout(ASK_TIMEOUT),
                await self._pool.send(endpoint, url, data, endpoint.headers(route)) as answer,
            ):
                if answer.status in (429, 502, 503, 504):
                    raise ConnectionError
                return jsontext.loads_or_none(await read_body(answer)) if answer.status == 200 else None
        except (aiohttp.ClientError, TimeoutError, Fault):
            raise ConnectionError from None

    def _retries(self, failure: Fault) -> int:
        """A URL that has never answered is more likely mistyped than busy, or its key has no quota."""
        if self._gate.starved and not self._pool.proven:
            return 0
        mistyped = failure.kind is Kind.MODEL_CONNECTION and not self._pool.proven
        return min(self._config.max_retries, 2) if mistyped else self._config.max_retries

    async def _back_off(self, failure: Fault, failures: int) -> None:
        pause = backoff(failures)
        if isinstance(failure, Refused) and failure.retry_after is not None:
            pause = min(failure.retry_after, max(self._pool.outage_timeout, 60))
        if failure.kind is Kind.RATE_LIMITED:
            self._gate.throttle(pause)
        self._log("retry", f"{failure}; again in {pause:.1f} s")
        await asyncio.sleep(pause)

    def _is_unavailable(self, failure: Fault) -> bool:
        """Whether a router or a server says that nothing can serve just now. That shows that the URL is right."""
        status = failure.status if isinstance(failure, Refused) else None
        return status == 503 or (status in (502, 504, 529) and self.server.lists_models)

    async def _was_outage(self, route: str, failure: Fault, failing_since: float) -> bool:
        """Tell a request that the endpoint cannot serve from an endpoint that serves none, and wait for the latter."""
        if failure.kind is Kind.CONTENT_FILTER or not (self._pool.proven or self._is_unavailable(failure)):
            return False
        if self._gate.back_since > failing_since:
            return True
        waiting = f"if so, waiting up to {self._pool.outage_timeout:g} s"
        self._log("retry", f"checking whether {self._endpoint} is down; {waiting}")
        return await self._gate.ride_out(functools.partial(self._is_up, route))

    async def _is_up(self, route: str) -> bool:
        """Ask for a token, or a gateway for its health. A router that lists its models may still serve none."""
        endpoint = self._endpoint
        ping: Json = {"model": self.server.model} if self.server.model else {}
        if route == "responses":
            ping |= {"input": "ping", "max_output_tokens": 16}
        else:
            ping |= {"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1}
        url, body = (endpoint.health_url, None) if endpoint.health_url else (endpoint.url(route), orjson.dumps(ping))
        patience = min(PROBE_TIMEOUT, max(self._config.request_timeout, ASK_TIMEOUT))
        try:
            async with Timeout(patience), await self._pool.send(endpoint, url, body, endpoint.headers(route)) as answer:
                said, status = jsontext.loads_or_none(await read_body(answer)), answer.status
        except (aiohttp.ClientError, TimeoutError, Fault):
            return False
        if status == 200 and isinstance(said, dict) and said.get("error"):
            status = Refused.inside(endpoint, said["error"]).status
        return status < 500 and status != 429


async def _read_refusal(response: aiohttp.ClientResponse) -> bytes:
    """Its text tells a full context from other faults, and may come in pieces."""
    try:
        return await response.content.readexactly(MAX_REFUSAL)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
