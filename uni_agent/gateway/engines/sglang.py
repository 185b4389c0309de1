"""SGLang's POST /generate, with token ids both ways."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp

from uni_agent.gateway.engines import EngineError, Generation, Output, Overflow
from uni_agent.gateway.engines.replicas import HttpEngine, Replica, ReplicaError, failure

_COUNTED_TOKENS = re.compile(r"(\d+) tokens from the input")


class SglangEngine(HttpEngine):
    async def usable_length(self, replica: Replica, listed: int) -> int:
        """SGLang lists the model's context length even if its KV cache holds fewer tokens."""
        if replica.seen and replica.up and replica.max_model_len:
            return min(listed, replica.max_model_len)
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            timeout = aiohttp.ClientTimeout(total=self.probe_timeout / 2)
            async with self.client.get(replica.url + "/server_info", timeout=timeout) as response:
                info = await response.json()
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
        sampled: list[int] = []
        finished = False
        try:
            async with contextlib.aclosing(self.post(replica.url + "/generate", body)) as batches:
                async for events in batches:
                    for event in events:
                        _check_whole_prompt(event, generation)
                        output = _read(event, sampled)
                        sampled += output.ids
                        finished = finished or bool(output.finish)
                        yield output
        finally:
            if not finished:
                self.post_in_background(replica.url + "/abort_request", {"rid": rid})
        if not finished:
            raise ReplicaError("its reply ended early")


def _sampling(replica: Replica, generation: Generation) -> dict[str, Any]:
    sampling = {"sampling_seed" if key == "seed" else key: value for key, value in generation.sampling.items()}
    if sampling.get("top_k") == 0:
        sampling["top_k"] = -1
    room = generation.max_tokens
    if replica.max_model_len:  # some versions refuse a request that could fill the context to its last token
        room = min(room, replica.max_model_len - 1 - len(generation.prompt))
    if room < 1:
        raise Overflow("The prompt fills the context.", replica.max_model_len)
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
    return Output(ids, [triple[0] for triple in triples], reason.get("type"))
