"""An endpoint's error answers, and what they mean."""

from __future__ import annotations

import email.utils
import re
import time
from collections.abc import Mapping
from typing import Any

import orjson

from uni_agent import jsontext
from uni_agent.errors import Fault, Kind, http_kind
from uni_agent.model.endpoint import Endpoint

# Only the start of a message is read: further on, a server may quote the request, which can hold any words.
MESSAGE_LENGTH = 600
CONTEXT_FULL = re.compile(
    r"maximum (model|allowed|prompt|input|sequence) length|model token limit"
    r"|(prompt|input)( \w+)? (is )?too long|(prompt|input|message)s?( tokens?| length| token count)?( \S+)? exceeds?\b"
    r"|exceeds? (the )?max(imum)? (message|number of) tokens|range of input length"
    r"|max_(new_|completion_)?tokens must be at least 1, got (0|-)",
    re.IGNORECASE,
)
# A message may name the context as a setting or as a model's feature. It must also say that something is too much.
CONTEXT = re.compile(r"context[ _]?(length|window|size|limit)", re.IGNORECASE)
EXCESS = re.compile(
    r"exceed|overflow|[ _]limit|>|\b(max|maximum|too|than|over|past|beyond|full|fit|out of|enough|reached|reduce)\b",
    re.IGNORECASE,
)
RATE = re.compile(  # or another limit of the account
    r"\b(per (second|minute|min|hour|day)|[TR]P[MD]|rate[ _-]?limit\w*|quota|credits?|balance|billing)\b", re.IGNORECASE
)
NOT_TOKENS = re.compile(r"\b(bytes|[KM]i?B)\b|string too long")
FILTERED = re.compile(r"content_filter|content_policy_violation|SensitiveContentDetected|data_inspection_failed")
STATUS_BY_WORD = {
    "rate_limit": 429,
    "insufficient_quota": 429,
    "overloaded": 529,
    "authentication": 401,
    "invalid_api_key": 401,
    "permission": 403,
    "not_found": 404,
    "invalid_request": 400,
    "invalid_prompt": 400,
    "content_filter": 400,
}


class Refused(Fault):
    """The endpoint answered with an error, as an HTTP status or inside a 200."""

    def __init__(self, endpoint: Endpoint, status: int, body: bytes, retry_after: float | None = None) -> None:
        body = endpoint.redact(body)
        self.status = status
        self.body = body
        self.retry_after = retry_after
        self.said = _message(body)
        # Whether the conversation no longer fits. The link also sets this when the request's size shows it.
        self.overflow = says_context_is_full(status, self.said)
        kind = Kind.MODEL_REQUEST if self.overflow else http_kind(status)
        kind = Kind.CONTENT_FILTER if status == 400 and FILTERED.search(self.said) else kind
        text = " ".join(body.decode(errors="replace").split())
        super().__init__(kind, f"{endpoint} answered HTTP {status}: {text[:500]}")

    @classmethod
    def inside(cls, endpoint: Endpoint, error: Any) -> Refused:
        """An error object that came in a 200. Its code stands for the HTTP status."""
        fields = error if isinstance(error, dict) else {"message": str(error)}
        body = orjson.dumps({"error": fields})
        words = f"{fields.get('code')} {fields.get('type')}"
        if re.fullmatch(r"[45]\d\d", code := str(fields.get("code"))):
            return cls(endpoint, int(code), body)
        status = next((status for word, status in STATUS_BY_WORD.items() if word in words), None)
        return cls(endpoint, status or (400 if says_context_is_full(400, _message(body)) else 500), body)

    @property
    def about_the_request(self) -> bool:
        """Whether a changed request might pass."""
        return self.kind is Kind.MODEL_REQUEST and not RATE.search(self.said)


class ContextFilled(Refused):
    """The model wrote until its context was full. To ask again would give it a second sample."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint, 400, orjson.dumps({"error": {"message": "the context window is full"}}))

    @property
    def about_the_request(self) -> bool:
        return False


def says_context_is_full(status: int, message: str) -> bool:
    """A rate limit may also speak of too many tokens, a proxy of too many bytes, and a 5xx of a shared cache."""
    message = message[:MESSAGE_LENGTH]
    if not 400 <= status < 500 or status in (408, 429) or RATE.search(message) or NOT_TOKENS.search(message):
        return False
    return bool(CONTEXT_FULL.search(message) or (CONTEXT.search(message) and EXCESS.search(message)))


def _message(body: bytes) -> str:
    """An error's code, parameter and message, or else the start of its text."""
    error = jsontext.loads_or_none(body)
    error = error[0] if isinstance(error, list) and error else error
    error = error.get("error") or error if isinstance(error, dict) else error
    if not isinstance(error, dict) or not isinstance(error.get("message"), str):
        return body[: 4 * MESSAGE_LENGTH].decode(errors="replace")[:MESSAGE_LENGTH]
    raw = error["metadata"].get("raw") if isinstance(error.get("metadata"), dict) else None  # OpenRouter's provider's
    names = [error.get(key) for key in ("code", "type", "param")]
    parts = [*(name for name in names if isinstance(name, str) and not name.isdigit()), error["message"], raw]
    return " ".join(part for part in parts if isinstance(part, str))[:MESSAGE_LENGTH]


def retry_after(headers: Mapping[str, str]) -> float | None:
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", text):
        return float(text)
    try:
        return max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None
