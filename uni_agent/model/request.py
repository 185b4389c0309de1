"""A request for a reply, in a form in which its settings can change without serialising its history again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import orjson

from uni_agent.model.dialects import Dialect, Json


@dataclass(slots=True)
class Request:
    dialect: Dialect
    settings: Json  # every key but the history and the output cap
    history: Sequence[bytes | bytearray]  # its entries as JSON with commas between them, in any number of pieces
    size: int  # of the history, in bytes
    cap: int | None = None
    cap_key: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    # Sent by a command of the agent's, or while one runs. It does not stop the clock, and nothing is learned from it.
    aside: bool = False
    main: bool = True  # it continues the agent's main conversation, and is not a sub-agent's or a request to compact

    @classmethod
    def of(cls, dialect: Dialect, body: Json, headers: Mapping[str, str] | None = None) -> Request:
        settings, entries = dict(body), body.get(dialect.history_key)
        if isinstance(entries, list) and entries:
            del settings[dialect.history_key]
        history = [orjson.dumps(entries)[1:-1]] if isinstance(entries, list) and entries else []
        request = cls(dialect, settings, history, sum(map(len, history)), None, dialect.cap_keys[0], headers or {})
        for key in dialect.cap_keys:  # a request with both is refused by some vendors, so the last one stands
            if type(cap := settings.pop(key, None)) is int:
                request.cap, request.cap_key = cap, key
        return request

    def encode(self) -> bytes:
        settings = self.settings if self.cap is None else {**self.settings, self.cap_key: self.cap}
        if not self.history:
            return orjson.dumps(settings)
        head = orjson.dumps({**settings, self.dialect.history_key: []})[:-2]
        return b"".join((head, *self.history, b"]}"))
