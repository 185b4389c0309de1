"""Where the model is, and how it is sampled."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlsplit, urlunsplit

from pydantic import Field, JsonValue, field_validator

from uni_agent.schema import Config, Count, KeyProblem, Seconds, Text

SHORTEST_SECRET = 8  # stand-ins such as "EMPTY" are ordinary words
AZURE = re.compile(r"^[^/]*//[^/]*\.azure\.(com|us|cn)\b|/openai/deployments/|[?&]api-version=")
SECRET_PARAMETER = re.compile(r"key|token|secret|sig|auth|pass|code", re.IGNORECASE)
VARIABLE = re.compile(r"\$\{(\w+)\}")


class ModelConfig(Config):
    """`agent.model`. A value that is not set is not sent."""

    temperature: float | None = Field(None, ge=0)
    """The sampling temperature."""
    top_p: float | None = Field(None, gt=0, le=1)
    """The threshold for nucleus sampling."""
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    """Sample from only this many of the likeliest tokens."""
    max_total_tokens: Count | None = None
    """The context length: the prompt and the completion together."""
    max_tokens_per_turn: Count | None = None
    """The output cap of one request."""
    base_url: str | None = None
    """The endpoint's URL, if the run gives none."""
    api_key: Text | None = Field(None, repr=False)
    """The endpoint's key, if the run gives none."""
    model_name: Text | None = None
    """The model's name, if the run gives none."""
    headers: dict[str, Text] = Field({}, repr=False)
    """Further HTTP headers, such as `{X-Team-Key: "${TEAM_KEY}"}`. `${NAME}` reads the driver's environment. The values
    are treated as secrets, so no log or result shows them."""
    extra_body: dict[str, JsonValue] = {}
    """Values that are merged into the body of each request."""
    max_retries: int = Field(5, ge=0, le=100)
    """How many times a failed request is sent again."""
    request_timeout: Seconds = 1800
    """The seconds without a token after which a request is sent again. A keep-alive is not a token."""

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
        if key and not _fits_a_header(key):
            raise ValueError("holds a character that no HTTP header can carry. Copy the key again.")
        return key and key.strip()

    @field_validator("headers")
    @classmethod
    def _header_names(cls, headers: dict[str, str]) -> dict[str, str]:
        for number, name in enumerate(headers, 1):
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise ValueError(f"the name of header {number} is not valid. Write each as `Name: value`.")
            if name.lower() in ("content-length", "transfer-encoding"):
                raise ValueError(f"{name} is set for each request. Remove it.")
        return headers

    def endpoint(self) -> Endpoint:
        """Reads each `${NAME}` in the headers from this process's environment."""
        assert self.base_url
        headers = {name: _expand(f"agent.model.headers.{name}", value) for name, value in self.headers.items()}
        return Endpoint(self.base_url, self.api_key, self.model_name, extra_headers=headers)

    def sampling(self) -> dict[str, Any]:
        values = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return {name: value for name, value in values.items() if value is not None}


def _fits_a_header(value: str) -> bool:
    return value.strip().isascii() and value.strip().isprintable()


def _expand(key: str, value: str) -> str:
    for name in VARIABLE.findall(value):
        if not os.environ.get(name):
            raise KeyProblem(key, f"the environment variable {name} is not set. Export it.")
    value = VARIABLE.sub(lambda found: os.environ[found[1]].strip(), value)
    if not _fits_a_header(value):
        raise KeyProblem(key, "holds a character that no HTTP header can carry. Copy the value again.")
    return value.strip()


def _spellings(character: str) -> str:
    """A pattern for the ways in which a server may write one character of a key."""
    if character.isalnum():
        return character
    code = ord(character)
    return rf"(?:\\{{0,4}}{re.escape(character)}|%(?:25)?{code:02x}|\\{{1,4}}u{code:04x}|&#?\w{{2,6}};)"


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    api_key: str | None = field(default=None, repr=False)
    model_name: str | None = None
    # If set, a GET here tells whether the endpoint is up, and endpoints that share it back off together.
    health_url: str | None = None
    direct: bool = False  # it is a session of the run's own gateway, so no HTTP proxy lies on the way
    extra_headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)

    def url(self, route: str) -> str:
        """The URL of a route such as "chat/completions". The Anthropic wire has `/v1` once, typed or not."""
        parts = urlsplit(self.base_url)
        path = parts.path.rstrip("/")
        if route.startswith("messages") and not path.endswith("/v1"):
            path += "/v1"
        return urlunsplit((parts.scheme, parts.netloc, f"{path}/{route}", parts.query, ""))

    def headers(self, route: str, more: Mapping[str, str] | None = None) -> dict[str, str]:
        """The headers of a request. The user's own replace any other of the same name."""
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
            headers |= {"api-key": self.api_key} if AZURE.search(self.base_url) else {}
        if route.startswith("messages"):
            headers["anthropic-version"] = "2023-06-01"
            headers |= {"x-api-key": self.api_key} if self.api_key else {}
        if more or self.extra_headers:
            pairs = [*headers.items(), *(more or {}).items(), *self.extra_headers.items()]
            return dict({name.lower(): (name, value) for name, value in pairs}.values())
        return headers

    def secrets(self) -> list[str]:
        """What no log may show, the longest first: the key, any key in the URL's query, and each header's value with
        and without its scheme."""
        query = parse_qsl(urlsplit(self.base_url).query.replace("+", "%2B"))
        values = {self.api_key or "", *(value for name, value in query if SECRET_PARAMETER.search(name))}
        for value in self.extra_headers.values():
            values |= {value, value.rpartition(" ")[2]}
        return sorted((value for value in values if len(value) >= SHORTEST_SECRET), key=len, reverse=True)

    def redact(self, said: bytes) -> bytes:
        """Servers quote keys, also escaped for JSON, a URL or HTML. Call this before the text is shortened."""
        for secret in self.secrets():
            said = re.sub("".join(map(_spellings, secret)).encode(), b"[key]", said, flags=re.IGNORECASE)
        return said

    def __str__(self) -> str:
        return self.base_url.partition("?")[0]  # a query may hold a key
