"""A simulated inference engine: continuous batching, chunked prefill, and a prefix cache of blocks with LRU eviction.

As in vLLM, requests are admitted first come, first served, a request's last prompt token is always computed, and a
finished request frees its blocks from the last to the first. Unlike vLLM, it reserves a request's output blocks at the
start, so it never preempts.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

BLOCK = 16
PREFILL_CHUNK = 4096  # tokens in one step


@dataclass(frozen=True)
class Speed:
    """The seconds that a step takes."""

    step: float = 0.004
    sequence: float = 0.00015  # more for each request that decodes
    token: float = 0.00005  # more for each token that is prefilled


@dataclass(eq=False)
class Request:
    blocks: list  # a key for each full block of prompt and output, equal only if all before it is equal too
    prompt_tokens: int
    output_tokens: int
    on_done: Callable
    cached_tokens: int = 0
    computed: int = 0


def block_keys(tokens):
    keys, key = [], 0
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        keys.append(key := hash((key, *tokens[end - BLOCK : end])))
    return keys


class Engine:
    def __init__(self, cache_tokens, speed=None):
        self.blocks, self.speed = cache_tokens // BLOCK, speed or Speed()
        self.queries = self.hits = 0  # prompt tokens, as vLLM's counters
        self.waiting, self.running = deque(), []
        self._pinned, self._evictable = {}, OrderedDict()

    @property
    def busy(self):
        return bool(self.waiting or self.running)

    def step(self):
        """Returns the step's duration, and the requests that end with it. Pass those to `finish` at that time."""
        prefilled = decoding = 0
        for request in self.running:
            if request.computed >= request.prompt_tokens:
                request.computed, decoding = request.computed + 1, decoding + 1
            else:
                prefilled += self._prefill(request, prefilled)
        while self.waiting and prefilled < PREFILL_CHUNK and self._allocate(self.waiting[0]):
            self.running.append(request := self.waiting.popleft())
            prefilled += self._prefill(request, prefilled)
        done = [each for each in self.running if each.computed >= each.prompt_tokens + each.output_tokens - 1]
        return self.speed.step + decoding * self.speed.sequence + prefilled * self.speed.token, done

    def finish(self, request):
        self.running.remove(request)
        for key in reversed(request.blocks):
            self._pinned[key] -= 1
            if not self._pinned[key]:
                del self._pinned[key]
                self._evictable[key] = None
        request.on_done(request)

    def _prefill(self, request, so_far):
        tokens = min(request.prompt_tokens - request.computed, PREFILL_CHUNK - so_far)
        request.computed += tokens
        return tokens

    def _allocate(self, request):
        pinned, evictable = self._pinned, self._evictable
        partial = len(self.running) + 1  # each request also has a block that is not full
        if self.running and len(pinned) + sum(key not in pinned for key in request.blocks) + partial > self.blocks:
            return False
        usable = request.blocks[: (request.prompt_tokens - 1) // BLOCK]
        hits = next((at for at, key in enumerate(usable) if key not in pinned and key not in evictable), len(usable))
        request.computed = request.cached_tokens = hits * BLOCK
        self.queries, self.hits = self.queries + request.prompt_tokens, self.hits + request.cached_tokens
        for key in request.blocks:
            evictable.pop(key, None)
            pinned[key] = pinned.get(key, 0) + 1
        while evictable and len(pinned) + len(evictable) + partial > self.blocks:
            evictable.popitem(last=False)
        return True
