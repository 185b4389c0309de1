"""An engine behind one or more HTTP servers: routing and health."""

from __future__ import annotations

import asyncio
import contextlib
import io
import logging
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import aiohttp
import orjson

from uni_agent.errors import BadInput
from uni_agent.gateway.engines import Engine, EngineError, Generation, Output, Overflow, Prompt
from uni_agent.gateway.engines.events import ReplicaError, Unavailable
from uni_agent.gateway.logprobs import PROBE_PROMPT, LogprobsKind, common_kind, measure_kind
from uni_agent.timeouts import Timeout

if TYPE_CHECKING:
    from uni_agent.gateway.settings import Settings

log = logging.getLogger("uni_agent.gateway")
_CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError, ConnectionError)
_FORMAT_ERRORS = (ValueError, LookupError, TypeError, AttributeError)
_GREEDY = {"temperature": 0.0}


@dataclass(eq=False)
class Replica:
    url: str
    up: bool = False
    seen: bool = False  # whether it has ever told us its model
    model: str | None = None
    owner: str | None = None  # "vllm" or "sglang", if it is one of those
    max_model_len: int | None = None
    logprobs_kind: asyncio.Task[LogprobsKind] | None = None  # measured again after the replica was down
    stream_interval: int | None = None  # the tokens to ask for in each event, if the server is known to allow that
    running: int = 0
    sessions: int = 0
    probe: asyncio.Task[bool] | None = None
    hung: bool = False  # its sockets are open, but it answers nothing
    must_generate: bool = False  # listing its models is not enough to count as up, until it has generated again
    silent_since: float = 0  # when it last gave an output, or got a request while it had none
    # The requests that wait for its next output, each with the replicas that it has not tried.
    waiting: dict[asyncio.Timeout, list[Replica]] = field(default_factory=dict)


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


class HttpEngine(Engine):
    probe_interval = 5.0
    probe_timeout = 10.0
    stall_timeout = 20.0  # for one token, from a replica that has given no request anything for `probe_timeout`
    silence_timeout = 3600.0  # a queue can be long, and an unstreamed reply sends nothing until it ends

    def __init__(self, urls: Sequence[str], key: str | None = None) -> None:
        roots = dict.fromkeys(map(_root, urls))
        self._replicas = [Replica(root) for root in roots]
        self._assigned: dict[str, Replica] = {}
        self._chosen: dict[str, str] = {}  # by session, the replica that its owner last asked for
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

    async def usable_length(self, replica: Replica, listed: int) -> int:
        """How many tokens a prompt and its reply may have together. `listed` is what GET /v1/models says."""
        return listed

    def fitting_max_tokens(self, error: Overflow, generation: Generation) -> int:
        """The largest `max_tokens` that a server which answered with `error` accepts. Below 1 if there is none."""
        return (error.limit or 0) - len(generation.prompt)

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
            tasks = [monitor, *(task for each in self._replicas for task in (each.probe, each.logprobs_kind) if task)]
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
        self._chosen.pop(session, None)
        self._unassign(session)

    def _follow_choice(self, session: str, url: str | None) -> None:
        """Only a new choice moves the session, so that it does not return to a replica that has failed it."""
        if url and self._chosen.get(session) != url:
            self._chosen[session] = url
            if chosen := next((each for each in self._replicas if each.url == _root(url)), None):
                self._unassign(session)
                self._assigned[session] = chosen
                chosen.sessions += 1

    def _unassign(self, session: str) -> None:
        if replica := self._assigned.pop(session, None):
            replica.sessions -= 1

    async def generate(self, generation: Generation) -> AsyncGenerator[Output, None]:
        self._follow_choice(generation.session, generation.replica)
        untried, problem = list(self._replicas), "it hangs"
        while untried := [each for each in untried if not each.hung]:
            replica = self._route(generation.session, untried)
            untried.remove(replica)
            started = False
            replica.silent_since = replica.silent_since if replica.running else time.monotonic()
            replica.running += 1
            try:
                async with contextlib.aclosing(self._generate_once_known(replica, generation)) as outputs:
                    while output := await _next_output(replica, outputs, untried):
                        started = True
                        yield output
                return
            except (ReplicaError, *_CONNECTION_ERRORS) as error:
                problem = str(error) or type(error).__name__
                replica.must_generate |= isinstance(error, Unavailable)
                self._set_health(replica, problem)
                if started:
                    raise EngineError(f"The engine failed in the middle of a reply: {problem}") from error
            except _FORMAT_ERRORS as error:
                raise EngineError(f"The engine's reply is not of the expected form: {error!r}") from error
            finally:
                replica.running -= 1
        raise EngineError(f"No engine replica gave a reply. The last one: {problem}", 503)

    async def _generate_once_known(self, replica: Replica, generation: Generation) -> AsyncGenerator[Output, None]:
        if not replica.seen and not await asyncio.shield(self._probe(replica)):
            raise ReplicaError("it is not answering GET /v1/models")
        kind = await self._logprobs_kind(replica)
        async with contextlib.aclosing(self._generate_what_fits(replica, generation)) as outputs:
            async for output in outputs:
                output.logprobs_kind = kind
                yield output

    async def _generate_what_fits(self, replica: Replica, generation: Generation) -> AsyncGenerator[Output, None]:
        """A server may allow fewer tokens than it lists, or list no limit. It refuses before it samples a token."""
        try:
            async with contextlib.aclosing(self.generate_on(replica, generation)) as outputs:
                async for output in outputs:
                    yield output
            return
        except Overflow as error:
            fitting = self.fitting_max_tokens(error, generation)
            if not 0 < fitting < generation.max_tokens:
                raise
        async with contextlib.aclosing(self.generate_on(replica, replace(generation, max_tokens=fitting))) as outputs:
            async for output in outputs:
                yield output

    async def measure_logprobs(self) -> LogprobsKind:
        """The kind of logprobs that the replicas which are up give."""
        await asyncio.gather(*map(self._probe, self._replicas))
        try:
            return common_kind([await self._logprobs_kind(each) for each in self._replicas if each.up])
        except (ReplicaError, *_CONNECTION_ERRORS):
            return "unknown"

    async def _logprobs_kind(self, replica: Replica) -> LogprobsKind:
        if replica.logprobs_kind is None:
            replica.logprobs_kind = asyncio.create_task(self._measure_logprobs(replica))
        return await asyncio.shield(replica.logprobs_kind)

    async def _measure_logprobs(self, replica: Replica) -> LogprobsKind:
        async def first_logprob(sampling: Mapping[str, Any]) -> float:
            outputs = self.generate_on(replica, Generation("probe", Prompt.of(PROBE_PROMPT), 1, sampling))
            (logprob,) = [each async for output in outputs for each in output.logprobs or ()]
            return logprob

        if replica.owner not in ("vllm", "sglang"):  # another server may sample, or route, in other ways
            return "unknown"
        try:
            return await measure_kind(first_logprob)
        except (ReplicaError, *_CONNECTION_ERRORS):
            replica.logprobs_kind = None
            raise
        except (EngineError, Overflow, *_FORMAT_ERRORS) as error:
            log.warning("The engine at %s did not show which kind of logprobs it gives: %s", replica.url, error)
            return "unknown"

    def _route(self, session: str, untried: list[Replica]) -> Replica:
        replica = self._assigned.get(session)
        if replica and replica.up and replica in untried:
            return replica
        self._unassign(session)
        replica = self._assigned[session] = min(untried, key=lambda each: (not each.up, each.running, each.sessions))
        replica.sessions += 1
        return replica

    def _set_health(self, replica: Replica, problem: str | None) -> None:
        if problem and replica.up:
            log.warning("The engine at %s is down: %s", replica.url, problem)
            replica.logprobs_kind = None  # it may come back with other flags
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
            replica.probe = asyncio.create_task(self._check_health(replica))
        return replica.probe

    async def _check_health(self, replica: Replica) -> bool:
        """A replica that gives outputs meanwhile is busy, not hung, however long a probe takes."""
        began = time.monotonic()
        try:
            async with Timeout(self.probe_timeout) as limit:
                problem = await self._ask_models(replica)
                stalled = replica.running > 0 and began - replica.silent_since > self.probe_timeout
                if not problem and (replica.must_generate or (stalled and len(self._replicas) > 1)):
                    limit.restart(self.stall_timeout)
                    await self._ask_one_token(replica)
        except (ReplicaError, *_CONNECTION_ERRORS) as error:
            problem = str(error) or type(error).__name__
            if limit.expired() and replica.up and replica.running and replica.silent_since > began:
                return True
        replica.hung = limit.expired()
        self._set_health(replica, "it hangs" if replica.hung else problem)
        for waiting, others in replica.waiting.items() if replica.hung else ():
            if any(each.up for each in others) and not waiting.expired():
                waiting.reschedule(0)
        return replica.up

    async def _ask_one_token(self, replica: Replica) -> None:
        replica.must_generate = True
        with contextlib.suppress(Overflow, *_FORMAT_ERRORS):
            try:
                async for _ in self.generate_on(replica, Generation("probe", Prompt.of(PROBE_PROMPT), 1, _GREEDY)):
                    pass
            except EngineError as error:  # any answer shows that it is alive, unless it says otherwise
                if isinstance(error, Unavailable):
                    raise
        replica.must_generate = False

    async def _ask_models(self, replica: Replica) -> str | None:
        """Note its model and its context length. Returns what is wrong with it, if anything."""
        async with self.client.get(replica.url + "/v1/models") as response:
            status, data = response.status, await response.read()
        if status >= 500 or status in (401, 403):
            return f"HTTP {status}" + ("" if status >= 500 else ". Set UNI_AGENT_ENGINE_KEY.")
        with contextlib.suppress(*_FORMAT_ERRORS):  # a router in front of the engine may not list models
            model = orjson.loads(data)["data"][0]
            replica.model, replica.owner = model["id"], model.get("owned_by")
            replica.max_model_len = await self.usable_length(replica, int(model["max_model_len"]))
        self.max_model_len = min(filter(None, (each.max_model_len for each in self._replicas)), default=None)
        replica.seen = True
        return None

    def post_in_background(self, url: str, body: Any) -> None:
        """Send a request whose answer is not needed."""

        async def post() -> None:
            with contextlib.suppress(*_CONNECTION_ERRORS):
                async with self.client.post(url, data=orjson.dumps(body), timeout=aiohttp.ClientTimeout(total=10)):
                    pass

        if not self.client.closed:
            task = asyncio.create_task(post())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def post(self, url: str, body: bytes) -> aiohttp.ClientResponse:
        # A BytesIO, because aiohttp warns of a bytes body over 1 MiB, which a long prompt exceeds.
        with contextlib.suppress(aiohttp.ServerDisconnectedError):  # the server closed an idle connection just then
            return await self.client.post(url, data=io.BytesIO(body))
        return await self.client.post(url, data=io.BytesIO(body))


async def _next_output(
    replica: Replica, outputs: AsyncGenerator[Output, None], untried: list[Replica]
) -> Output | None:
    """The health check ends this wait if the replica hangs and another can take the request."""
    try:
        async with asyncio.timeout(None) as waiting:
            replica.waiting[waiting] = untried
            output = await anext(outputs, None)
    except TimeoutError:
        raise ReplicaError("it hangs") from None
    finally:
        del replica.waiting[waiting]
    replica.silent_since, replica.must_generate, replica.hung = time.monotonic(), False, False
    return output
