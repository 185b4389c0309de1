"""Which distribution an engine's logprobs describe: how to find out, and how a user changes it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal

# raw: the log-softmax of the model's logits.
# temperature: of the logits divided by the temperature, before top_k, top_p and min_p.
# processed: of the distribution that was sampled, after the temperature, top_k, top_p and min_p.
# mixed: a trajectory's turns came from replicas of different kinds.
LogprobsKind = Literal["raw", "temperature", "processed", "mixed", "unknown"]

PROBE_PROMPT = (90, 17, 63)  # ids that every vocabulary has, and after which no token is certain
_MEANING: dict[LogprobsKind, str] = {
    "raw": "they are the model's own, without the temperature, top_k or top_p",
    "temperature": "they include the temperature, but not top_k or top_p",
    "processed": "they include the temperature, top_k and top_p",
    "mixed": "the replicas give different kinds, so start them all with the same flags",
    "unknown": "the engine does not say whether they include the temperature",
}
_FOR_A_TRAINER = "A trainer that recomputes logprobs at the sampling temperature, as verl does,"
_ADVICE: dict[tuple[str, LogprobsKind], str] = {
    ("vllm", "raw"): f"{_FOR_A_TRAINER} needs vLLM started with --logprobs-mode processed_logprobs",
    ("vllm", "processed"): (
        f"{_FOR_A_TRAINER} gets the same values while top_k and top_p are off. "
        "For raw ones, start vLLM with --logprobs-mode raw_logprobs"
    ),
    ("sglang", "raw"): f"{_FOR_A_TRAINER} needs SGLang started without SGLANG_RETURN_ORIGINAL_LOGPROB",
    ("sglang", "temperature"): (
        f"{_FOR_A_TRAINER} gets the same values. For raw ones, start SGLang with SGLANG_RETURN_ORIGINAL_LOGPROB=1"
    ),
    ("cpu", "raw"): f"{_FOR_A_TRAINER} gets the same values only at temperature 1",
}
_GENERAL_ADVICE = (
    f"{_FOR_A_TRAINER} needs vLLM started with --logprobs-mode processed_logprobs, or SGLang with its defaults"
)


async def measure_kind(first_logprob: Callable[[Mapping[str, Any]], Awaitable[float]]) -> LogprobsKind:
    """Neither vLLM nor SGLang reports its kind, so ask for the likeliest token at two temperatures.

    `first_logprob` samples one token after PROBE_PROMPT. The token is forced by top_p and not by top_k, because
    SGLang treats a top_k of 1 as greedy sampling and then leaves the temperature out."""
    cold, hot = [await first_logprob({"temperature": each, "top_p": 1e-6}) for each in (0.1, 2.0)]
    if abs(hot) < 1e-6:  # the only token that top_p left is certain
        return "processed"
    # The temperature moves the logprob by several nats; a GPU's rounding moves it by a tenth or two.
    return "temperature" if cold - hot > 0.5 else "raw"


def common_kind(kinds: Iterable[LogprobsKind]) -> LogprobsKind:
    distinct = set(kinds) or {"unknown"}
    return distinct.pop() if len(distinct) == 1 else "mixed"


def explain(engine: str, kind: LogprobsKind) -> str:
    """What this kind means, and which server flag gives a trainer the kind that it needs."""
    return f"{kind}: {_MEANING[kind]}. {_ADVICE.get((engine, kind), _GENERAL_ADVICE)}"
