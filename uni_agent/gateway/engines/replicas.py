"""An engine behind one or more HTTP servers: routing, health, and reading their replies."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import aiohttp
import orjson

from uni_agent import sse
from uni_agent.errors import BadInput
from uni_agent.gateway.engines import Engine, EngineError, Generation, Output, Overflow

if TYPE_CHECKING:
    from uni_agent.gateway.settings import Settings

log = logging.getLogger("uni_agent.gateway")
_OVERFLOW = (
    "maximum context length",
    "longer than the maximum model length",
    "longer than the model's context length",
    "exceeds the maximum allowed length",
)
_BROKEN = (aiohttp.ClientError, TimeoutError, ConnectionError)
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)
_ECHO = b'"prompt_token_ids":'


class Unwell(EngineError):
    """This replica failed; another may not."""


@dataclass(eq=False)
class Replica:
    url: str
    up: bool = False
    seen: bool = False  # whether it has ever told us its model
    model: str | None = None
    max_model_len: int | None = None
    running: int = 0
    sessions: int = 0
    probe: asyncio.Task[bool] | None = None


class HttpEngine(Engine):
    probe_interval = 5.0
    probe_timeout = 10.0
    silence_timeout = 3600.0  # a queue can be long, and an unstreamed reply is silent until it is whole

    def __init__(self, urls: Sequence[str], key: str | None = None) -> None:
        roots = dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in urls)
        self._replicas = [Replica(root) for root in roots]
        self._homes: dict[str, Replica] = {}
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._tasks: set[asyncio.Task[Any]] = set()
        self._monitor: asyncio.Task[None] | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        if not settings.engine_urls:
            raise BadInput(f"--engine {settings.engine} needs --engine-url, the server's root: http://host:8000.")
        return cls(settings.engine_urls, settings.engine_key)

    @abstractmethod
    def generate_on(self, replica: Replica, generation: Generation) -> AsyncGenerator[Output, None]: ...

    async def start(self) -> None:
        self.client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # both servers drop idle connections at 5 s
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=self.silence_timeout),
            headers=self._headers,
            read_bufsize=2**20,
        )
        self._monitor = asyncio.create_task(self._watch())
        await self.healthy()

    async def close(self) -> None:
        if monitor := self._monitor:
            self._monitor = None
            tasks = [monitor, *(replica.probe for replica in self._replicas if replica.probe)]
            for task in tasks:
                task.cancel()
            await asyncio.wait([*tasks, *self._tasks], timeout=2)
            await self.client.close()

    async def healthy(self) -> bool:
        waiting = set(map(self._probe, self._replicas))
        while waiting:
            done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            if any(not probe.cancelled() and probe.result() for probe in done):
                return True
        return False

    def release(self, session: str) -> None:
        if home := self._homes.pop(session, None):
            home.sessions -= 1

    async def generate(self, generation: Generation) -> AsyncGenerator[Output, None]:
        untried, problem = list(self._replicas), ""
        while untried:
            replica = self._route(generation.session, untried)
            untried.remove(replica)
            begun = False
            replica.running += 1
            try:
                if not replica.seen and not await asyncio.shield(self._probe(replica)):
                    raise Unwell("it is not answering GET /v1/models")
                async with contextlib.aclosing(self.generate_on(replica, generation)) as outputs:
                    async for output in outputs:
                        begun = True
                        yield output
                return
            except (Unwell, *_BROKEN) as error:
                problem = str(error) or type(error).__name__
                self._mark(replica, problem)
                if begun:
                    raise EngineError(f"The engine failed in the middle of a reply: {problem}") from error
            except _UNREADABLE as error:
                raise EngineError(f"The engine's reply is not of the expected form: {error!r}") from error
            finally:
                replica.running -= 1
        raise EngineError(f"No engine replica gave a reply. The last one: {problem}", 503)

    def _route(self, session: str, untried: list[Replica]) -> Replica:
        home = self._homes.get(session)
        if home and home.up and home in untried:
            return home
        self.release(session)
        home = self._homes[session] = min(untried, key=lambda each: (not each.up, each.running, each.sessions))
        home.sessions += 1
        return home

    def _mark(self, replica: Replica, problem: str | None) -> None:
        if problem and replica.up:
            log.warning("The engine at %s is down: %s", replica.url, problem)
        replica.up = problem is None

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self.probe_interval)
            for replica in self._replicas:
                self._probe(replica)

    def _probe(self, replica: Replica) -> asyncio.Task[bool]:
        if replica.probe is None:
            replica.up = True  # until it is known, so that a replica that is down from the start is logged
        if replica.probe is None or replica.probe.done():
            replica.probe = asyncio.create_task(self._ask_model(replica))
        return replica.probe

    async def _ask_model(self, replica: Replica) -> bool:
        timeout = aiohttp.ClientTimeout(total=self.probe_timeout)
        try:
            async with self.client.get(replica.url + "/v1/models", timeout=timeout) as response:
                status, data = response.status, await response.read()
        except _BROKEN as error:
            self._mark(replica, str(error) or type(error).__name__)
            return False
        if status >= 500 or status in (401, 403):
            self._mark(replica, f"HTTP {status}" + ("" if status >= 500 else ". Set UNI_AGENT_ENGINE_KEY."))
            return False
        with contextlib.suppress(*_UNREADABLE):  # a router in front of the engine may not list models
            model = orjson.loads(data)["data"][0]
            replica.model = model["id"]
            replica.max_model_len = int(model["max_model_len"])
        self.max_model_len = min(filter(None, (each.max_model_len for each in self._replicas)), default=None)
        replica.seen = True
        self._mark(replica, None)
        return True

    def tell(self, url: str, body: Any) -> None:
        """Post in the background, where no answer is needed."""

        async def post() -> None:
            with contextlib.suppress(*_BROKEN):
                async with self.client.post(url, data=orjson.dumps(body), timeout=aiohttp.ClientTimeout(total=10)):
                    pass

        if not self.client.closed:
            task = asyncio.create_task(post())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def post(self, url: str, body: bytes) -> AsyncGenerator[list[Any], None]:
        """The JSON events of a reply, as many at a time as have arrived. An unstreamed reply is one event."""
        async with await self._send(url, body) as response:
            if response.status != 200:
                raise failure(response.status, (await response.content.read(4096)).decode(errors="replace"))
            if response.content_type == "application/json":
                yield [_event(await response.read())]
                return
            reader = sse.EventReader()
            async for chunk in response.content.iter_any():
                if events := [_event(data) for data in reader.feed(chunk) if data != sse.DONE]:
                    yield events

    async def _send(self, url: str, body: bytes) -> aiohttp.ClientResponse:
        def payload() -> aiohttp.Payload:
            return aiohttp.BytesPayload(body) if len(body) <= 2**20 else _LargeBody(body)

        with contextlib.suppress(aiohttp.ServerDisconnectedError):  # the server closed an idle connection just then
            return await self.client.post(url, data=payload())
        return await self.client.post(url, data=payload())


class _LargeBody(aiohttp.BytesPayload):
    """aiohttp warns of bytes over 1 MiB, which a long prompt passes."""

    def __init__(self, body: bytes) -> None:
        super().__init__(b"")
        self._value, self._size = body, len(body)


def _event(data: bytes) -> Any:
    at = data.find(_ECHO)  # vLLM sends the whole prompt back, which need not be parsed
    if at >= 0 and data[at + len(_ECHO) : at + len(_ECHO) + 2].lstrip().startswith(b"["):
        data = data[:at] + _ECHO + b"null" + data[data.index(b"]", at) + 1 :]
    event = orjson.loads(data)
    error = event.get("error") or (event if event.get("object") == "error" else None)
    if error:
        status = error.get("code") if isinstance(error, dict) else None
        raise failure(status if isinstance(status, int) else 500, str(error))
    return event


def failure(status: int, message: str) -> Exception:
    if any(words in message for words in _OVERFLOW):
        return Overflow(message)
    kind = Unwell if status >= 500 or status in (404, 408, 429) else EngineError
    return kind(f"The engine answered {status}: {message[:500]}")
