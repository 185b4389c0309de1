"""SGLang's POST /generate, with token ids both ways."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import secrets
from collections.abc import AsyncGenerator
from typing import Any

from uni_agent.gateway.engines import EngineError, Generation, Output, Overflow
from uni_agent.gateway.engines.replicas import HttpEngine, Replica, Unwell, failure

_ASKED_TOO_MUCH = re.compile(r"context length (?:is|of) (\d+) tokens.*?(\d+) tokens from the input")


class SglangEngine(HttpEngine):
    async def generate_on(self, replica: Replica, generation: Generation) -> AsyncGenerator[Output, None]:
        """A small KV cache or speculative decoding leaves less room than the server lists. Only its refusal tells."""
        try:
            async with contextlib.aclosing(self._generate(replica, generation)) as outputs:
                async for output in outputs:
                    yield output
            return
        except Overflow as error:
            said = _ASKED_TOO_MUCH.search(str(error))
            if not said:
                raise
        smaller = dataclasses.replace(
            generation, max_tokens=min(generation.max_tokens, int(said[1]) - int(said[2]) - 1)
        )
        async with contextlib.aclosing(self._generate(replica, smaller)) as outputs:
            async for output in outputs:
                yield output

    async def _generate(self, replica: Replica, generation: Generation) -> AsyncGenerator[Output, None]:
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
                        output = _read(event, sampled)
                        sampled += output.ids
                        finished = finished or bool(output.finish)
                        yield output
        finally:
            if not finished:
                self.tell(replica.url + "/abort_request", {"rid": rid})
        if not finished:
            raise Unwell("its reply ended early")


def _sampling(replica: Replica, generation: Generation) -> dict[str, Any]:
    sampling = {"sampling_seed" if key == "seed" else key: value for key, value in generation.sampling.items()}
    if sampling.get("top_k") == 0:
        sampling["top_k"] = -1
    room = generation.max_tokens
    if replica.max_model_len:  # some versions refuse a request that could fill the context to its last token
        room = min(room, replica.max_model_len - 1 - len(generation.prompt))
    if room < 1:
        raise Overflow("The prompt fills the context.")
    return sampling | {"max_new_tokens": room, "stop_token_ids": list(generation.stop_ids)}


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
