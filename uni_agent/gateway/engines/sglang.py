"""SGLang's POST /generate, with token ids both ways."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp

from uni_agent.gateway.engines import EngineError, Generation, Output, Overflow
from uni_agent.gateway.engines.events import STREAM_INTERVAL, ReplicaError, failure, parse_event, read_events
from uni_agent.gateway.engines.replicas import HttpEngine, Replica

_COUNTED_TOKENS = re.compile(r"(\d+) tokens from the input")
_CUMULATIVE_INTERVAL = 64  # tokens in each event, where each event also repeats all earlier ones
_SMALL_EVENT = 8192  # bytes
_GROWTH = 1.25


class SglangEngine(HttpEngine):
    async def usable_length(self, replica: Replica, listed: int) -> int:
        """SGLang lists the model's context length even if its KV cache holds fewer tokens."""
        if replica.seen and replica.up and replica.max_model_len:
            return min(listed, replica.max_model_len)
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            timeout = aiohttp.ClientTimeout(total=self.probe_timeout / 2)
            async with self.client.get(replica.url + "/server_info", timeout=timeout) as response:
                info = await response.json()
            if "stream_interval" in info:  # else it may not know the key, and it refuses those that it does not know
                wanted = STREAM_INTERVAL if info.get("incremental_streaming_output") else _CUMULATIVE_INTERVAL
                replica.stream_interval = max(int(info["stream_interval"]), wanted)
            return min(listed, int(info["max_req_len"] if "max_req_len" in info else info["max_total_num_tokens"]))
        return listed

    def fitting_max_tokens(self, error: Overflow, generation: Generation) -> int:
        """The server may count reserved tokens as part of the prompt, as it does for speculative decoding."""
        counted = _COUNTED_TOKENS.search(str(error))
        return error.limit - int(counted[1]) - 1 if counted and error.limit else 0

    async def generate_on(self, replica: Replica, generation: Generation) -> AsyncGenerator[Output, None]:
        rid = secrets.token_hex(16)
        sampling = _sampling(replica, generation)
        fields = {"rid": rid, "sampling_params": sampling, "return_logprob": True, "stream": generation.stream}
        body = generation.prompt.json("input_ids", fields)
        reply = _Reply(generation)
        try:
            response = await self.post(replica.url + "/generate", body)
            async with response, contextlib.aclosing(read_events(response)) as batches:
                async for events in batches:
                    yield reply.read(events)
            if reply.unread:
                yield reply.parse([reply.unread])
        finally:
            if not reply.finished:
                self.post_in_background(replica.url + "/abort_request", {"rid": rid})
        if not reply.finished:
            raise ReplicaError("its reply ended early")


class _Reply:
    """By default each of SGLang's events holds the whole reply so far. Then an event is parsed only if it is small,
    or a quarter larger than the last one parsed, or the last of all, so the work is linear in the reply's length."""

    def __init__(self, generation: Generation) -> None:
        self.finished = False
        self.unread: bytes | None = None
        self._generation = generation
        self._sampled: list[int] = []
        self._cumulative = False
        self._parsed_size = 0

    def read(self, events: list[bytes]) -> Output:
        if not self._cumulative:
            return self.parse(events)
        size = len(events[-1])
        if max(_SMALL_EVENT, self._parsed_size) < size < _GROWTH * self._parsed_size:
            self.unread = events[-1]
            return Output([], [])  # a sign of life
        return self.parse(events[-1:])

    def parse(self, events: list[bytes]) -> Output:
        ids: list[int] = []
        logprobs: list[float] = []
        for number, data in enumerate(events, 1):
            if self._cumulative and number < len(events):
                continue
            event = parse_event(data)
            _check_whole_prompt(event, self._generation)
            output = _read(event, self._sampled)
            self._cumulative |= len(event.get("output_ids") or ()) > len(output.ids) > 0
            self._sampled += output.ids
            ids += output.ids
            logprobs += output.logprobs or ()
        self.unread, self._parsed_size = None, len(events[-1])
        self.finished |= bool(output.finish)
        return Output(ids, logprobs, output.finish, cached_tokens=output.cached_tokens)


def _sampling(replica: Replica, generation: Generation) -> dict[str, Any]:
    sampling = {"sampling_seed" if key == "seed" else key: value for key, value in generation.sampling.items()}
    if sampling.get("top_k") == 0:
        sampling["top_k"] = -1
    room = generation.max_tokens
    if replica.max_model_len:  # some versions refuse a request that could fill the context to its last token
        room = min(room, replica.max_model_len - 1 - len(generation.prompt))
    if room < 1:
        raise Overflow("The prompt fills the context.", replica.max_model_len)
    if generation.stream and replica.stream_interval:
        sampling["stream_interval"] = replica.stream_interval
    return sampling | {"max_new_tokens": room, "stop_token_ids": list(generation.stop_ids)}


def _check_whole_prompt(event: Any, generation: Generation) -> None:
    """With --allow-auto-truncate the server shortens a prompt that is too long, and the trajectory would be false."""
    used = event["meta_info"].get("prompt_tokens")
    if used and used < len(generation.prompt):
        raise Overflow("The engine truncated the prompt.", used)


def _read(event: Any, sampled: list[int]) -> Output:
    """What is new in an event. Events hold the whole reply so far, or only the new part if the server is set to."""
    meta = event["meta_info"]
    reason = meta.get("finish_reason") or {}
    if reason and reason["type"] not in ("stop", "length"):
        if status := reason.get("status_code"):  # a stream's form of an HTTP error, such as a full queue
            raise failure(status, str(reason.get("message")))
        return Output([], [], "abort")
    if isinstance(reason.get("matched"), str):  # we give it no stop text: this is "NaN happened", with a made-up token
        raise EngineError(f"The engine's sampling failed: {reason['matched'][:100]}")
    ids, triples = event["output_ids"], meta.get("output_token_logprobs") or []
    total = meta.get("completion_tokens")
    if total is None:
        total = len(ids) if ids[: len(sampled)] == sampled else len(sampled) + len(ids)
    new = total - len(sampled)
    if new < 0 or len(ids) not in (new, total) or len(triples) not in (new, total):
        raise EngineError(f"The engine gave {len(triples)} logprobs for {len(ids)} tokens, and counted {total}.")
    ids, triples = ids[len(ids) - new :], triples[len(triples) - new :]
    if [triple[1] for triple in triples] != ids:
        raise EngineError("The engine's logprobs are for other tokens than it sampled.")
    return Output(ids, [triple[0] for triple in triples], reason.get("type"), cached_tokens=meta.get("cached_tokens"))
