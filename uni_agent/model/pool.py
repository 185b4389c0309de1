"""What the model calls of one process share: HTTP connections, and what is known about each endpoint."""

from __future__ import annotations

import contextlib
import functools
import io
import socket
import urllib.request
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

import aiohttp

from uni_agent.model.endpoint import Endpoint
from uni_agent.model.gate import EndpointChange, Gate
from uni_agent.model.server import Server

PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 90_000}


class ModelPool:
    def __init__(self, outage_timeout: float = 600, report: Callable[[EndpointChange], None] = lambda _: None) -> None:
        self.report = report
        self.outage_timeout = outage_timeout
        self.proven = False  # an endpoint of this run has answered, so one that fails now has gone away
        self.gates: dict[str, Gate] = {}
        self._gateway_gates: set[str] = set()
        self._servers: dict[tuple[str, str | None], Server] = {}
        self._session: aiohttp.ClientSession | None = None

    def gate(self, endpoint: Endpoint) -> Gate:
        if endpoint.health_url:
            self._gateway_gates.add(endpoint.health_url)
        return self._gate(endpoint.health_url or str(endpoint))

    def server(self, endpoint: Endpoint) -> Server:
        if endpoint.direct:  # each session has a URL of its own
            return Server(endpoint.model_name, is_gateway=True)
        key = endpoint.base_url, endpoint.model_name
        return self._servers.get(key) or self._servers.setdefault(key, Server(endpoint.model_name))

    def apply(self, change: EndpointChange) -> None:
        """Act on what another process of the same service has found."""
        self.proven |= change.state == "answered"
        self._gate(change.endpoint).apply(change)

    def _gate(self, name: str) -> Gate:
        if name not in self.gates:
            self.gates[name] = Gate(name, self.outage_timeout, self.report)
        return self.gates[name]

    async def wait(self, endpoint: Endpoint | None) -> None:
        """Return once this endpoint is neither down nor telling us to back off. None stands for the gateways."""
        for gate in [self.gate(endpoint)] if endpoint else [self.gates[name] for name in self._gateway_gates]:
            await gate.wait()

    async def send(
        self, endpoint: Endpoint, url: str, body: bytes | None, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        """POST the body, or GET if there is none. The caller sets the time limit."""
        if not self._session:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30, socket_factory=_new_socket),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            )
        return await self._session.request(
            "GET" if body is None else "POST",
            url,
            data=body if body is None or len(body) < 1 << 20 else io.BytesIO(body),
            headers=headers,
            allow_redirects=False,
            proxy=proxy_for(endpoint),
        )

    async def close(self) -> None:
        for gate in self.gates.values():
            gate.close()
        for server in self._servers.values():
            server.close()
        if self._session:
            await self._session.close()


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A host that vanishes closes no connection. Unprobed, the silence would pass for a model that is thinking."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in PROBES.items():
        with contextlib.suppress(AttributeError, OSError):  # no system has them all
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened


def proxy_for(endpoint: Endpoint) -> str | None:
    """The HTTP proxy that the environment names for it, if any."""
    return None if endpoint.direct else _proxy(*urlsplit(endpoint.base_url)[:2])


@functools.cache
def _proxy(scheme: str, host: str) -> str | None:
    """Looked up once: aiohttp's own lookup starts a thread for each request."""
    local = urlsplit(f"//{host}").hostname in ("localhost", "127.0.0.1", "::1")
    return None if local or urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
