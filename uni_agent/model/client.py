"""Requests to a model endpoint. Each failure is retried, waited out, or given its kind."""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import functools
import io
import math
import random
import re
import socket
import time
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar
from urllib.parse import urlsplit

import aiohttp
import orjson

from uni_agent.errors import Fault, Kind, http_kind
from uni_agent.model.clock import Clock
from uni_agent.model.endpoint import Endpoint, ModelConfig
from uni_agent.model.gate import EndpointChange, Gate
from uni_agent.model.supervisor import Supervisor

T = TypeVar("T")

MAX_REPLY = 64 << 20
ABORTED = ("abort", "error")  # why a reply ended, if the engine gave up on it
PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 90_000}
OVERFLOW = re.compile(
    r"maximum context length|maximum model length|context[ _](length|window|size)|maximum allowed length"
    r"|prompt is too long|input is too long|exceeds? (the )?max(imum)? (message|number of) tokens",
    re.IGNORECASE,
)


class Refused(Fault):
    """The endpoint answered with an HTTP error."""

    def __init__(self, endpoint: Endpoint, status: int, body: bytes, retry_after: float | None = None) -> None:
        if endpoint.api_key and len(endpoint.api_key) >= 8:  # some servers quote the key that they refuse
            body = body.replace(endpoint.api_key.encode(), b"[key]")
        self.status = status
        self.body = body
        self.retry_after = retry_after
        text = " ".join(body.decode(errors="replace").split())
        self.overflow = status == 413 or (status in (400, 422) and bool(OVERFLOW.search(text)))
        super().__init__(http_kind(status), f"{endpoint} answered HTTP {status}: {text[:500]}")


class ModelPool:
    """The connections and gates of one process."""

    def __init__(self, outage_timeout: float = 600, report: Callable[[EndpointChange], None] = lambda _: None) -> None:
        self.report = report
        self.outage_timeout = outage_timeout
        self.proven = False  # an endpoint of this run has answered, so one that fails now has gone away
        self.gates: dict[str, Gate] = {}
        self._session: aiohttp.ClientSession | None = None

    @property
    def session(self) -> aiohttp.ClientSession:
        if not self._session:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=30, socket_factory=_new_socket)
            self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        return self._session

    def gate(self, endpoint: Endpoint) -> Gate:
        return self._gate(endpoint.health_url or str(endpoint))

    def apply(self, change: EndpointChange) -> None:
        """Act on what another process of the same service has found."""
        self.proven |= change.state == "answered"
        self._gate(change.endpoint).apply(change)

    def _gate(self, name: str) -> Gate:
        if name not in self.gates:
            self.gates[name] = Gate(name, self.outage_timeout, self.report)
        return self.gates[name]

    async def wait(self) -> None:
        """Return once no endpoint is down or telling us to back off."""
        for gate in list(self.gates.values()):
            await gate.wait()

    async def close(self) -> None:
        for gate in self.gates.values():
            gate.close()
        if self._session:
            await self._session.close()


class ModelLink:
    """One attempt's way to its endpoint."""

    def __init__(
        self,
        pool: ModelPool,
        endpoint: Endpoint,
        config: ModelConfig,
        clock: Clock | None = None,
        log: Callable[[str, str], None] = lambda _event, _text: None,
        supervisor: Supervisor | None = None,
    ) -> None:
        self._supervisor = supervisor or Supervisor()
        self.pool = pool
        self.endpoint = endpoint
        self.config = config
        self.clock = clock or Clock()
        self._log = log
        self._gate = pool.gate(endpoint)
        self._timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=config.request_timeout)

    async def post(
        self,
        route: str,
        body: bytes,
        consume: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """POST to a route such as "chat/completions", and return what `consume` makes of a 200.

        The request is sent again if it or `consume` fails in a way that may pass. That time is not the agent's.
        """
        failures, failing_since = 0, math.inf
        while True:
            with contextlib.nullcontext() if self._gate.is_open else self.clock.paused():
                await self._gate.enter()
            sent = time.monotonic()
            try:
                async with contextlib.AsyncExitStack() as stack:
                    with self.clock.paused():
                        await stack.enter_async_context(self._supervisor.request())
                    sent = time.monotonic()
                    return await self._send(route, body, consume, headers)
            except Fault as fault:
                if not fault.policy.retry:
                    raise
                failure = fault
            finally:
                self._gate.leave()
            failures, failing_since = failures + 1, min(failing_since, time.monotonic())
            with self.clock.paused(refund=time.monotonic() - sent):
                spent = failures > self._retries(failure)
                if (spent or self._gate.starved) and await self._was_outage(route, failing_since):
                    failures, failing_since = 0, math.inf
                elif spent:
                    raise failure
                else:
                    await self._back_off(failure, failures)

    async def _send(
        self,
        route: str,
        body: bytes,
        consume: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        headers: Mapping[str, str] | None,
    ) -> T:
        try:
            async with await self._request("POST", self.endpoint.url(route), route, body, headers) as response:
                if response.status != 200:
                    said = await _read_refusal(response)
                    raise Refused(self.endpoint, response.status, said, _retry_after(response.headers))
                result = await consume(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            why = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error).partition("?")[0]
            raise Fault(Kind.MODEL_CONNECTION, f"cannot reach {self.endpoint}: {why or 'it did not answer'}") from None
        if not self.pool.proven:
            self.pool.proven = True
            self.pool.report(EndpointChange(self._gate.name, "answered"))
        self._gate.succeeded()
        return result

    async def _request(
        self, method: str, url: str, route: str, body: bytes | None, headers: Mapping[str, str] | None = None
    ) -> aiohttp.ClientResponse:
        return await self.pool.session.request(
            method,
            url,
            data=body if body is None or len(body) < 1 << 20 else io.BytesIO(body),
            headers={**self.endpoint.headers(route), **(headers or {})},
            timeout=self._timeout,
            allow_redirects=False,
            proxy=None if self.endpoint.direct else _proxy(*urlsplit(url)[:2]),
        )

    def _retries(self, failure: Fault) -> int:
        """A URL that has never answered is more likely mistyped than busy, or its key has no quota."""
        if self._gate.starved and not self.pool.proven:
            return 0
        mistyped = failure.kind is Kind.MODEL_CONNECTION and not self.pool.proven
        return min(self.config.max_retries, 2) if mistyped else self.config.max_retries

    async def _back_off(self, failure: Fault, failures: int) -> None:
        pause = min(0.5 * 2 ** (failures - 1), 30) * random.uniform(0.75, 1.25)
        if isinstance(failure, Refused) and failure.retry_after is not None:
            pause = min(failure.retry_after, max(self.pool.outage_timeout, 60))
        if failure.kind is Kind.RATE_LIMITED:
            self._gate.throttle(pause)
        self._log("retry", f"{failure}; again in {pause:.1f} s")
        await asyncio.sleep(pause)

    async def _was_outage(self, route: str, failing_since: float) -> bool:
        """Tell a request that the endpoint cannot serve from an endpoint that serves none, and wait for the latter."""
        if not self.pool.proven:
            return False
        if self._gate.back_since > failing_since:
            return True
        self._log(
            "retry", f"checking whether {self.endpoint} is down; if so, waiting up to {self.pool.outage_timeout:g} s"
        )
        return await self._gate.ride_out(functools.partial(self._is_up, route))

    async def _is_up(self, route: str) -> bool:
        ping: dict[str, object] = {"model": self.endpoint.model_name} if self.endpoint.model_name else {}
        if route == "responses":
            ping |= {"input": "ping", "max_output_tokens": 16}
        else:
            ping |= {"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1}
        if self.endpoint.health_url:
            request = self._request("GET", self.endpoint.health_url, route, None)
        else:
            request = self._request("POST", self.endpoint.url(route), route, orjson.dumps(ping))
        try:
            async with asyncio.timeout(60), await request as response:
                return response.status < 500 and response.status != 429
        except (aiohttp.ClientError, TimeoutError):
            return False


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > MAX_REPLY:
            raise Fault(Kind.MODEL_SERVER, f"the endpoint's reply is larger than {MAX_REPLY >> 20} MiB")
    return bytes(body)


async def _read_refusal(response: aiohttp.ClientResponse) -> bytes:
    """Its text tells a full context from other faults, and may come in pieces."""
    try:
        return await response.content.readexactly(65536)
    except asyncio.IncompleteReadError as whole:
        return whole.partial


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A host that vanishes closes no connection. Unprobed, the silence would pass for a model that is thinking."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in PROBES.items():
        with contextlib.suppress(AttributeError, OSError):  # no system has them all
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


@functools.cache
def _proxy(scheme: str, host: str) -> str | None:
    """Looked up once: aiohttp's own lookup starts a thread for each request."""
    local = urlsplit(f"//{host}").hostname in ("localhost", "127.0.0.1", "::1")
    return None if local or urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", text):
        return float(text)
    try:
        return max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None
