"""transformers on the CPU, for a machine with no GPU. Each session's key-value cache is kept between its turns."""

from __future__ import annotations

import asyncio
import importlib.util
import os
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from uni_agent.errors import BadInput
from uni_agent.gateway.engines import Engine, Generation, Output, Overflow

if TYPE_CHECKING:
    from uni_agent.gateway.settings import Settings

_PREFILL = 512  # tokens a step, so that other requests and an abort get their turn


@dataclass
class _Cache:
    ids: list[int] = field(default_factory=list)
    values: Any = None

    def keep(self, prompt: list[int]) -> int:
        """Crop the cache to the prefix that it shares with `prompt`, whose last token is always run, for its logits."""
        pairs = enumerate(zip(self.ids, prompt[:-1], strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(self.ids), len(prompt) - 1))
        if shared < len(self.ids):
            # Sliding-window and recurrent layers cannot go back.
            if shared and all(type(layer).__name__ == "DynamicLayer" for layer in self.values.layers):
                self.values.crop(shared - len(self.ids))
            else:
                self.values, shared = None, 0
            del self.ids[shared:]
        return shared


class CpuEngine(Engine):
    """Logprobs are raw, as `vllm serve` gives them, or with `processed_logprobs` those of the distribution that was
    sampled, as verl asks for. `tokens_run` counts the tokens that went through the model."""

    def __init__(
        self, model_path: str, *, processed_logprobs: bool = False, cached_sessions: int = 8, model: Any = None
    ) -> None:
        """With `model`, which may be a trainer's and on any device, no weights are loaded."""
        for package in ("torch", "transformers"):
            if importlib.util.find_spec(package) is None:
                raise BadInput(f"--engine cpu needs {package}. Install the extra: pip install 'uni-agent[cpu]'.")
        self.tokens_run = 0
        self._model = model
        self._model_path = os.path.expanduser(model_path)
        self.logprobs_kind = "processed" if processed_logprobs else "raw"
        self._cached_sessions = cached_sessions
        self._caches: dict[str, _Cache] = {}
        self._slots = asyncio.Semaphore(cached_sessions)  # each running generation holds a cache too
        self._thread = ThreadPoolExecutor(1, "cpu-engine")

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        if settings.engine_urls:
            raise BadInput("--engine cpu runs the model itself. Leave out --engine-url, or use vllm or sglang.")
        return cls(settings.model_path)

    async def start(self) -> None:
        await self._run(self._load)

    async def close(self) -> None:
        self._caches.clear()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def release(self, session: str) -> None:
        self._caches.pop(session, None)

    async def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Call it only while nothing is being generated."""
        await self._run(self._model.load_state_dict, weights)
        self._caches.clear()

    async def generate(self, generation: Generation) -> AsyncGenerator[Output, None]:
        import torch

        ids = generation.prompt.tolist()
        begin = len(ids)
        max_tokens = min(
            generation.max_tokens, self.max_model_len - begin if self.max_model_len else generation.max_tokens
        )
        if max_tokens < 1:
            raise Overflow(f"The prompt of {begin} tokens fills the model's context.", self.max_model_len)
        random = torch.Generator()
        random.manual_seed(generation.sampling.get("seed", random.seed()))
        stop_ids = generation.stop_ids or self._eos_ids
        async with self._slots:
            cache = self._caches.pop(generation.session, None) or _Cache()
            done = await self._run(cache.keep, ids)
            for count in range(1, max_tokens + 1):
                for at in range(done, len(ids), _PREFILL):
                    logits = await self._run(self._forward, cache, ids[at : at + _PREFILL])
                token, logprob = await self._run(self._sample, logits, ids, begin, generation.sampling, random)
                done = len(ids)
                ids.append(token)
                if token in stop_ids or count == max_tokens:
                    break
                yield Output([token], [logprob])
            self._caches[generation.session] = cache
            if len(self._caches) > self._cached_sessions:
                del self._caches[next(iter(self._caches))]
        yield Output([token], [logprob], "stop" if token in stop_ids else "length")

    async def _run(self, work: Any, *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _load(self) -> None:
        if self._model is None:
            self._load_checkpoint()
        self.max_model_len = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        eos = self._model.generation_config.eos_token_id
        self._eos_ids = eos if isinstance(eos, list) else [eos]

    def _load_checkpoint(self) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        if "OMP_NUM_THREADS" not in os.environ:  # leave cores to the sandboxes: threads that share a core are very slow
            torch.set_num_threads(max(1, torch.get_num_threads() // 2))
        try:
            self._model = AutoModelForCausalLM.from_pretrained(self._model_path, dtype=torch.float32).eval()
        except (OSError, ValueError) as error:
            raise BadInput(f"--engine cpu cannot load the weights of {self._model_path}: {error}") from error

    def _forward(self, cache: _Cache, ids: list[int]) -> Any:
        import torch

        with torch.no_grad():
            given = torch.tensor([ids], device=self._model.device)
            out = self._model(given, past_key_values=cache.values, use_cache=True, logits_to_keep=1)
        cache.values = out.past_key_values
        cache.ids += ids
        self.tokens_run += len(ids)
        return out.logits[0, -1].cpu().double()

    def _sample(
        self, logits: Any, ids: list[int], begin: int, sampling: Mapping[str, Any], random: Any
    ) -> tuple[int, float]:
        import torch

        scores = _penalise(logits.clone(), ids, begin, sampling)
        temperature = sampling.get("temperature", 1.0)
        if temperature < 1e-5:
            token = int(scores.argmax())
        else:
            scores = _truncate(scores / temperature, sampling)
            token = int(torch.multinomial(scores.softmax(-1), 1, generator=random))
        return token, float((scores if self.logprobs_kind == "processed" else logits).log_softmax(-1)[token])


def _penalise(scores: Any, ids: list[int], begin: int, sampling: Mapping[str, Any]) -> Any:
    import torch

    if (penalty := sampling.get("repetition_penalty", 1)) != 1:
        seen = torch.tensor(ids).unique()
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    frequency, presence = sampling.get("frequency_penalty", 0), sampling.get("presence_penalty", 0)
    if (frequency or presence) and len(ids) > begin:
        seen, counts = torch.tensor(ids[begin:]).unique(return_counts=True)
        scores[seen] -= frequency * counts + presence
    return scores


def _truncate(scores: Any, sampling: Mapping[str, Any]) -> Any:
    if (min_p := sampling.get("min_p", 0)) > 0:
        scores = scores.masked_fill((scores - scores.max()).exp() < min_p, -float("inf"))
    if 0 < (top_k := sampling.get("top_k", 0)) < len(scores):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -float("inf"))
    if (top_p := sampling.get("top_p", 1)) < 1:
        probabilities, order = scores.softmax(-1).sort(descending=True)
        scores[order[probabilities.cumsum(-1) - probabilities >= top_p]] = -float("inf")
    return scores
