"""verl's LLM servers as an engine for the gateway."""

from __future__ import annotations

import asyncio
import base64
import os
from collections.abc import AsyncGenerator
from typing import Any, Literal

import numpy
import ray

from uni_agent.gateway import Engine, EngineError, Generation, Output, Overflow
from uni_agent.gateway.engines.events import failure
from uni_agent.gateway.engines.replicas import HttpEngine
from uni_agent.gateway.logprobs import LogprobsKind


class VerlEngine(Engine):
    """verl's client neither streams nor aborts, so a reply comes whole, and one that nobody awaits runs to its end."""

    silence_timeout = HttpEngine.silence_timeout

    shares_keys = True  # under `full_determinism` the key is the request's id too, and must be a session's own

    def __init__(self, client: Any, name: str, max_model_len: int | None, logprobs_mode: str | None = None) -> None:
        self._client = client
        self._sglang = name == "sglang"
        self.max_model_len = max_model_len and max_model_len - self._sglang  # it keeps one token spare
        self.logprobs_kind = _logprobs_kind(name, logprobs_mode)

    async def generate(self, generation: Generation) -> AsyncGenerator[Output, None]:
        prompt, sampling = generation.prompt.tolist(), self._sampling(generation)
        key = (self.shares_keys and generation.replica) or generation.session  # verl keeps each key on one server
        try:
            async with asyncio.timeout(self.silence_timeout):
                reply = await self._client.generate(key, prompt_ids=prompt, sampling_params=sampling)
        except TimeoutError as error:  # else keep-alives would hold the agent until its own time ran out
            raise EngineError(f"verl's engine gave no reply within {self.silence_timeout:g} s.") from error
        except (ray.exceptions.RayError, ValueError) as error:
            cause = getattr(error, "cause", None) or error
            if isinstance(overflow := failure(400, str(cause)), Overflow):
                raise overflow from error
            raise EngineError(f"verl's engine failed: {type(cause).__name__}: {str(cause)[:500]}") from error
        if not reply.token_ids and reply.stop_reason == "length":
            # An overflow raises. This is verl's answer when SGLang's logprobs do not match its tokens.
            raise EngineError("verl's engine gave no tokens. See its log.")
        yield Output(
            reply.token_ids,
            reply.log_probs,
            _finish(reply, generation),
            reply.extra_fields.get("min_global_steps"),
            reply.extra_fields.get("max_global_steps"),
            None if reply.routed_experts is None else Routing(numpy.asarray(reply.routed_experts)),
            cached_tokens=reply.extra_fields.get("num_cached_tokens"),
        )

    def _sampling(self, generation: Generation) -> dict[str, Any]:
        sampling = dict(generation.sampling)
        if self._sglang and "seed" in sampling:
            sampling["sampling_seed"] = sampling.pop("seed")
        if sampling.get("top_k") == 0:
            sampling["top_k"] = -1
        stop_ids = list(generation.stop_ids)
        return sampling | {"max_tokens": generation.max_tokens, "stop_token_ids": stop_ids, "logprobs": True}


def _logprobs_kind(name: str, logprobs_mode: str | None) -> LogprobsKind:
    """verl gives `rollout.logprobs_mode` to vLLM alone. SGLang reads a variable, which it shares with the trainer."""
    if name == "sglang":
        original = os.environ.get("SGLANG_RETURN_ORIGINAL_LOGPROB", "").lower() in ("1", "true")
        return "raw" if original else "temperature"
    if name in ("vllm", "cpu"):
        return "processed" if logprobs_mode == "processed_logprobs" else "raw"
    return "unknown"


def _finish(reply: Any, generation: Generation) -> Literal["stop", "length", "abort"]:
    if reply.stop_reason == "completed" and reply.token_ids:  # vLLM's one word for a stop and for a cut-off
        return "stop" if reply.token_ids[-1] in generation.stop_ids else "length"
    return "stop" if reply.stop_reason == "stop" else "length" if reply.stop_reason == "length" else "abort"


class Routing:
    """The experts of each token and layer. As a JSON list of lists, a long trajectory's would be tens of millions of
    Python objects, so its JSON form is packed."""

    def __init__(self, experts: Any) -> None:
        self._experts = experts

    def __getitem__(self, tokens: slice) -> Routing:
        return Routing(self._experts[tokens])

    def tolist(self) -> dict[str, Any]:
        small = self._experts.size and self._experts.min() >= 0 and self._experts.max() < 256
        experts = self._experts.astype("u1" if small else "<i2", copy=False)
        return {
            "dtype": experts.dtype.str,
            "shape": experts.shape,
            "data": base64.b64encode(experts.tobytes()).decode(),
        }

    @staticmethod
    def unpack(packed: dict[str, Any]) -> Any:
        return numpy.frombuffer(base64.b64decode(packed["data"]), packed["dtype"]).reshape(packed["shape"])
