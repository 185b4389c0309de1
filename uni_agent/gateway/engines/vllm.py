"""vLLM's POST /v1/completions, with token ids both ways."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator

from uni_agent.gateway.engines import EngineError, Generation, Output
from uni_agent.gateway.engines.replicas import HttpEngine, Replica, ReplicaError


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
        body = generation.prompt.json("prompt", fields)
        finished = False
        # Leaving this block early closes the connection, which is how vLLM is told to abort.
        async with contextlib.aclosing(self.post(replica.url + "/v1/completions", body)) as batches:
            async for events in batches:
                ids: list[int] = []
                logprobs: list[float] = []
                finish = None
                for choice in (choice for event in events for choice in event["choices"]):
                    new, scores = choice.get("token_ids") or [], (choice.get("logprobs") or {}).get("token_logprobs")
                    if choice.get("text") and choice.get("token_ids") is None:
                        raise EngineError("The engine gave no token ids. It must support return_token_ids.")
                    if len(new) != len(scores or ()):
                        raise EngineError(f"The engine gave {len(scores or ())} logprobs for {len(new)} tokens.")
                    ids += new
                    logprobs += scores or ()
                    finish = choice.get("finish_reason") or finish
                finished = finished or bool(finish)
                yield Output(ids, logprobs, finish if finish in (None, "stop", "length") else "abort")
        if not finished:
            raise ReplicaError("its reply ended early")
