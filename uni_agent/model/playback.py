"""Hands a reply on to a client that speaks the wire format itself. No call of a cut-off reply reaches it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import orjson

from uni_agent import sse
from uni_agent.model.dialects import Dialect, Ending, Json, Reply
from uni_agent.model.dialects.base import Stream


class Playback:
    """A `reading.Listener`. With `write`, text is passed on as it comes. Tool calls and the ending wait until the
    whole reply has been judged, because clients run a call at once. So does everything before the first token, so
    that an early failure can still be retried. The client gets a stream if it asked for one with `streams`, and else
    one body, whichever the server sent."""

    def __init__(
        self,
        dialect: Dialect,
        streams: bool,
        write: Callable[[bytes], Awaitable[None]] | None = None,
        hide_usage: bool = False,
    ) -> None:
        self.committed = False
        self._dialect = dialect
        self._streams = streams
        self._write = write if streams else None
        self._hide_usage = hide_usage  # the client did not ask for the closing chunk with the token counts
        self._stream: Stream | None = None
        self._held: list[Json] = []

    @property
    def content_type(self) -> str:
        return "text/event-stream" if self._streams else "application/json"

    def begin(self) -> None:
        self._stream, self._held = None, []

    async def take(self, events: list[Json], stream: Stream, wrote: bool) -> None:
        self._stream = stream
        self._held += events
        if self._write and self._held and not stream.closing and (wrote or self.committed):
            self.committed = True
            held, self._held = self._held, []
            await self._write(b"".join(map(sse.event, held)))

    def rest(self, reply: Reply, amend: Callable[[list[Json]], list[Json]] = list) -> bytes:
        """What the client has not had yet. A lost call is shown as a cut-off, of which clients tell the model.
        `amend` changes the last events of a cut-off stream."""
        whole = reply.ending is Ending.GOOD
        if not self._streams:
            body = self._dialect.whole(reply) if self._stream else reply.body
            return orjson.dumps(body if whole else self._dialect.cut_off(body))
        if not self._stream:
            self._stream, self._held = self._dialect.stream(), self._dialect.events(reply.body)
            for event in self._held:
                self._stream.feed(event)
        events = self._held if whole else amend(self._stream.cut_off(self._held))
        kept = [event for event in events if event.get("choices") or not self._hide_usage]
        return b"".join(map(sse.event, kept)) + self._dialect.end_of_stream
