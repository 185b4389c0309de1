"""A client for a gateway's admin routes."""

from __future__ import annotations

from typing import Any, Self

import aiohttp
import orjson

from uni_agent.errors import BadInput, Fault, Kind, http_kind
from uni_agent.gateway.session import Grant, Trajectory
from uni_agent.gateway.settings import SessionOptions


class Admin:
    """A client for a gateway's admin routes. It raises a Fault if the gateway is down or has lost the session."""

    def __init__(self, url: str, admin_key: str, timeout: float = 120) -> None:
        self.url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {admin_key}", "Content-Type": "application/json"}
        self._timeout = aiohttp.ClientTimeout(total=timeout, sock_connect=10)
        self._client: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    async def healthy(self) -> bool:
        try:
            await self._call("GET", "/health")
        except Fault:
            return False
        return True

    async def create(self, options: SessionOptions | None = None) -> Grant:
        """Open a session, and return its id, URL and key."""
        made = await self._call("POST", "/sessions", orjson.dumps(options or {}))
        return Grant(made["session_id"], made["base_url"], made["api_key"])

    async def finalize(self, session_id: str) -> list[Trajectory]:
        """End a session, and return its trajectories."""
        trajectories: list[Trajectory] = (await self._call("POST", f"/sessions/{session_id}/finalize"))["trajectories"]
        return trajectories

    async def move(self, session_id: str, replica: str) -> None:
        await self._call("PUT", f"/sessions/{session_id}/replica", orjson.dumps({"replica": replica}))

    async def delete(self, session_id: str) -> None:
        """A session that is already gone is no error."""
        await self._call("DELETE", f"/sessions/{session_id}")

    async def _call(self, method: str, path: str, body: bytes | None = None) -> Any:
        if self._client is None:
            self._client = aiohttp.ClientSession(headers=self._headers, timeout=self._timeout)
        try:
            async with self._client.request(method, self.url + path, data=body) as response:
                status, data = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Fault(Kind.MODEL_CONNECTION, f"The gateway at {self.url} is unreachable: {error}") from error
        if status == 200:
            return orjson.loads(data)
        if status == 404 and method == "DELETE":
            return None
        message = f"The gateway at {self.url} answered {status}: {data[:500].decode(errors='replace')}"
        if status == 400:
            raise BadInput(message)
        raise Fault(Kind.MODEL_SERVER if b"session_not_found" in data else http_kind(status), message)
