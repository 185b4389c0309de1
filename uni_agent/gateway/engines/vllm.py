"""vLLM's POST /v1/completions, with token ids both ways."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator

from uni_agent.gateway.engines import EngineError, Generation, Output
from uni_agent.gateway.engines.events import STREAM_INTERVAL, ReplicaError, parse_event, read_events
from uni_agent.gateway.engines.replicas import HttpEngine, Replica


class VllmEngine(HttpEngine):
    async def generate_on(self, replica: Replica, generation: Generation) -> AsyncGenerator[Output, None]:
        fields = {
            **generation.sampling,
            **({"model": replica.model} if replica.model else {}),
            "max_tokens": generation.max_tokens,
            "logprobs": 0,
            "return_token_ids": True,
            "stop_token_ids": list(generation.stop_ids),
            "stream": generation.stream,
        }
        if generation.stream:  # versions that do not know `stream_interval` ignore it
            fields |= {"stream_interval": STREAM_INTERVAL, "stream_options": {"include_usage": True}}
        response = await self.post(replica.url + "/v1/completions", generation.prompt.json("prompt", fields))
        finished = False
        # Leaving this block early closes the connection, which is how vLLM is told to abort.
        async with response, contextlib.aclosing(read_events(response)) as batches:
            async for events in batches:
                output = _read(events)
                finished = finished or bool(output.finish)
                yield output
        if not finished:
            raise ReplicaError("its reply ended early")


def _read(events: list[bytes]) -> Output:
    ids: list[int] = []
    logprobs: list[float] = []
    finish = cached = None
    for event in map(parse_event, events):
        for choice in event["choices"]:
            new, scores = choice.get("token_ids"), (choice.get("logprobs") or {}).get("token_logprobs") or ()
            if new is None and choice.get("text"):
                raise EngineError("The engine gave no token ids. It must support return_token_ids.")
            if len(new or ()) != len(scores):
                raise EngineError(f"The engine gave {len(scores)} logprobs for {len(new or ())} tokens.")
            ids += new or ()
            logprobs += scores
            finish = choice.get("finish_reason") or finish
        if usage := event.get("usage"):  # it has the details only under --enable-prompt-tokens-details
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return Output(ids, logprobs, finish if finish in (None, "stop", "length") else "abort", cached_tokens=cached)
