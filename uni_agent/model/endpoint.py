"""Where the model is, and how it is sampled."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from pydantic import Field, JsonValue, field_validator

from uni_agent.schema import Config, Count, Seconds, Text


class ModelConfig(Config):
    """`agent.model`. A value that is not set is not sent."""

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    max_total_tokens: Count | None = None
    max_tokens_per_turn: Count | None = None
    base_url: str | None = None
    api_key: Text | None = Field(None, repr=False)
    model_name: Text | None = None
    extra_body: dict[str, JsonValue] = {}
    max_retries: int = Field(5, ge=0, le=100)
    request_timeout: Seconds = 1800  # of silence

    @field_validator("base_url")
    @classmethod
    def _http_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in parts.netloc:
            raise ValueError("must be a URL such as http://localhost:8000/v1.")
        if parts.username is not None:
            raise ValueError("must not hold a user name or password. Give the key with API_KEY.")
        return url.strip()

    @field_validator("api_key")
    @classmethod
    def _header_value(cls, key: str | None) -> str | None:
        if key and not (key.strip().isascii() and key.strip().isprintable()):
            raise ValueError("holds a character that no HTTP header can carry. Copy the key again.")
        return key and key.strip()

    def sampling(self) -> dict[str, Any]:
        values = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    api_key: str | None = field(default=None, repr=False)
    model_name: str | None = None
    # If set, a GET here tells whether the endpoint is up, and endpoints that share it back off together.
    health_url: str | None = None
    direct: bool = False  # it is the run's own, so no HTTP proxy lies on the way

    def url(self, route: str) -> str:
        """The URL of a route such as "chat/completions". The Anthropic wire has `/v1` once, typed or not."""
        parts = urlsplit(self.base_url)
        path = parts.path.rstrip("/")
        if route.startswith("messages") and not path.endswith("/v1"):
            path += "/v1"
        return urlunsplit((parts.scheme, parts.netloc, f"{path}/{route}", parts.query, ""))

    def headers(self, route: str) -> dict[str, str]:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        if route.startswith("messages"):
            headers["anthropic-version"] = "2023-06-01"
            headers |= {"x-api-key": self.api_key} if self.api_key else {}
        return headers

    def __str__(self) -> str:
        return self.base_url.partition("?")[0]  # a query may hold a key
