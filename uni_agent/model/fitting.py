"""Fits each request to what its server accepts: an output cap that has room, under the name that the server knows,
and no setting that it refuses."""

from __future__ import annotations

import dataclasses
import re

import orjson

from uni_agent.model.dialects import Ending, Reply
from uni_agent.model.refusals import NOT_TOKENS, Refused, says_context_is_full
from uni_agent.model.request import Request
from uni_agent.model.server import Quirks, Server

BYTES_PER_TOKEN = 3  # for text that the server has not counted yet. Most text has more, so this errs on the safe side
TEMPLATE_TOKENS = 32  # kept free for what a chat template adds
LEAST_CAP = 1024  # an estimate never lowers the cap below this; if even that is too much, the server's refusal decides
RAISED_CAP = 65_536  # replaces a server's own cap, once that has cut a reply off
# Settings that a request works without, in the order in which they are given up.
OPTIONAL = ("top_k", "top_p", "temperature", "thinking", "stream_options", "include", "store")

_CAP = re.compile(r"max_(completion_|output_|new_)?tokens|the completion|in the output|output tokens", re.IGNORECASE)
_UNKNOWN = re.compile(
    r"unsupported|n[o']t support|unknown|unrecognized|unexpected|not (permitted|allowed)|cannot both|deprecated"
    r"|extra_forbidden|may only be|instead",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?<![\w.-])\d{4,8}(?![\w-]|\.\d)")
_BLAMES_PROMPT = re.compile(r"prompt|input|message", re.IGNORECASE)
_PORT = re.compile(r"(?<=[\w\]]):\d+", re.ASCII)
_LIMIT = re.compile(r"context (?:length|window) (?:is|of) (\d+)|\d+ \+ \d+ > (\d+)")
_PROMPT = re.compile(
    r"(\d+) in the messages|(\d+) tokens from the input|(?:has|contains) (\d+) input tokens|(\d+) \+ \d+ > \d+"
)


class Fitter:
    """Serves one attempt. What it learns about the server is shared with the other attempts."""

    def __init__(self, budget: int | None) -> None:
        self._budget = budget  # agent.model.max_total_tokens
        self._counted_size = 0  # of the last request that was answered
        self._counted_tokens = 0
        self._raise_cap = False

    def estimate(self, request: Request, bytes_per_token: float = BYTES_PER_TOKEN) -> int:
        """The prompt's tokens: the server's last count, and an estimate for what has been added since."""
        if self._counted_tokens and request.size >= self._counted_size:
            return self._counted_tokens + int((request.size - self._counted_size) / bytes_per_token)
        return int((request.size + len(orjson.dumps(request.settings))) / bytes_per_token)

    def fit(self, request: Request, server: Server) -> Request:
        """A copy of the request, changed by what is known of the server."""
        quirks = server.quirks(request.dialect)
        fitted = dataclasses.replace(request, cap_key=quirks.cap_key or request.cap_key)
        if quirks.refused or (server.model and not request.settings.get("model")):
            fitted.settings = {key: value for key, value in request.settings.items() if key not in quirks.refused}
            if server.model and not fitted.settings.get("model"):
                fitted.settings["model"] = server.model
        if fitted.cap is None and self._raise_cap:
            fitted.cap, fitted.cap_key = RAISED_CAP, quirks.cap_key or request.dialect.cap_keys[-1]
        if fitted.cap and quirks.most_output:
            fitted.cap = min(fitted.cap, quirks.most_output)
        if fitted.cap and server.context:
            room = server.context - self.estimate(request) - TEMPLATE_TOKENS
            fitted.cap = min(fitted.cap, max(room, min(LEAST_CAP, server.context // 8)))
        return fitted

    def refit(self, request: Request, refusal: Refused, server: Server, learned: Quirks) -> bool:
        """Change a refused request so that it may pass, and note why in `learned`. False if nothing can help;
        `refusal.overflow` then says whether the context is full."""
        if not refusal.about_the_request:
            return False
        if not refusal.overflow and _UNKNOWN.search(refusal.said) and _drop_or_rename(request, refusal.said, learned):
            return True
        context = server.context or self._budget
        shown = refusal.status != 413 and not NOT_TOKENS.search(refusal.said)  # a proxy counts bytes, not tokens
        if shown and not refusal.overflow and not _CAP.search(refusal.said):
            refusal.overflow = self._size_shows_overflow(request, refusal.said, context)
        if request.cap is None:
            return False
        # A server may add the cap to the prompt without saying so.
        vague = says_context_is_full(refusal.status, refusal.said) and not _BLAMES_PROMPT.search(refusal.said)
        may_count_cap = vague and request.cap > LEAST_CAP and not server.is_gateway
        crowded = shown and server.context and self.estimate(request) + request.cap > server.context
        if _CAP.search(refusal.said) or (crowded and not refusal.overflow) or may_count_cap:
            return _lower_cap(request, refusal, learned)
        return False

    def answered(self, request: Request, reply: Reply, server: Server) -> None:
        usage = reply.usage
        if usage.prompt_tokens:
            self._counted_size, self._counted_tokens = request.size, usage.prompt_tokens
        if reply.ending is Ending.CUT_OFF and request.cap is None and not server.is_gateway:
            used = usage.prompt_tokens + usage.completion_tokens
            self._raise_cap |= not server.context or used < server.context - TEMPLATE_TOKENS

    def _size_shows_overflow(self, request: Request, said: str, context: int | None) -> bool:
        """In whatever words, the request has passed the known context, or a length in the message that the last one
        was still under."""
        tokens = self.estimate(request, BYTES_PER_TOKEN if self._counted_tokens else 4)
        if context and tokens >= context:
            return True
        return bool(self._counted_tokens) and any(self._counted_tokens <= each <= tokens for each in _lengths(said))


def _drop_or_rename(request: Request, said: str, learned: Quirks) -> bool:
    others = [key for key in request.dialect.cap_keys if key != request.cap_key]
    if request.cap and others and request.cap_key in said and not learned.cap_key and not _numbers(said):
        request.cap_key = learned.cap_key = others[0]
        return True
    for key in OPTIONAL:
        if key in request.settings and re.search(rf"\b{key}\b", said):
            request.settings = {name: value for name, value in request.settings.items() if name != key}
            learned.refused[key] = said
            return True
    return False


def _lower_cap(request: Request, refusal: Refused, learned: Quirks) -> bool:
    """To what the message says will fit. Failing that, leave the cap to the server, or try a quarter of it."""
    assert request.cap is not None
    said = refusal.said.replace(",", "")
    limit, prompt = (
        int(found[found.lastindex or 0]) if (found := each.search(said)) else 0 for each in (_LIMIT, _PROMPT)
    )
    lower = [number for number in _numbers(said) if number < request.cap]
    if re.search(r"at least 1 got (0|-)", said) or 0 < limit <= prompt:
        return False
    if limit and prompt and limit - prompt < request.cap:
        request.cap = limit - prompt
    elif lower and not refusal.overflow and _CAP.search(said):
        request.cap = learned.most_output = max(lower)
    elif request.dialect.default_cap is None:
        request.cap = None
    elif request.cap > 1:
        request.cap = max(request.cap // 4, 1)
    else:
        return False
    return True


def _lengths(said: str) -> list[int]:
    """The numbers that may be a context length, and not a year, a port, an error code or a place in the body."""
    if re.search(r"tokens|\d\s*token|词元", said, re.IGNORECASE):
        return _numbers(said)
    return [number for number in _numbers(_PORT.sub("", said)) if number % 100 == 0 or number % 128 in (0, 127)]


def _numbers(said: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(re.sub(r"(?<=\d),(?=\d{3}\b)", "", said))]
