"""Avoids reading a long conversation again on each turn.

A chat client sends its whole history with each request. Most clients send the very bytes of their last request, with
the new messages added to the list. A digest shows that, and then only the new messages are parsed. Any other request
is read whole, with the same result.
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

import orjson

from uni_agent import jsontext
from uni_agent.gateway.conversation import ApiError, Json
from uni_agent.gateway.session import Position, Session
from uni_agent.gateway.wire import Wire

MIN_BYTES = 32_768  # a shorter body is as quickly read whole


@dataclass(slots=True)
class LastRequest:
    wire: type[Wire]
    start: int  # the items of its list of messages are body[start:end]
    end: int
    after: int  # the number of bytes that follow them
    digest: bytes  # of the whole body
    position: Position


def read_request(session: Session, wire_class: type[Wire], data: bytes) -> tuple[Wire, Position]:
    """A request, and its place in the session. Its messages may lack those that come before that place."""
    last = session.last_request
    if last and last.wire is wire_class and (found := _read_new_messages(session, last, data)):
        return found
    body = read_object(data)
    wire = wire_class(body)
    position = session.locate(wire.request)
    wanted = len(data) >= MIN_BYTES and wire.request.messages[-1].role != "assistant"
    if wanted and wire.history_key and (span := _find_items(data, body, wire.history_key)):
        digest = hashlib.sha256(data).digest()
        session.last_request = LastRequest(wire_class, *span, len(data) - span[1], digest, position)
    return wire, position


def read_object(data: bytes) -> Json:
    try:
        body = jsontext.loads(data or b"{}")
    except ValueError as error:
        raise ApiError(f"The body cannot be read as JSON: {error}.") from error
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return body


def _read_new_messages(session: Session, last: LastRequest, data: bytes) -> tuple[Wire, Position] | None:
    end = len(data) - last.after
    if end <= last.end or data[last.end] != ord(","):
        return None
    earlier = hashlib.sha256(memoryview(data)[: last.end])
    whole = earlier.copy()
    earlier.update(data[end:])
    if earlier.digest() != last.digest:
        return None
    try:
        jsontext.loads(b"[%b]" % data[last.end + 1 : end], None)  # what was inserted is items, and nothing else
        wire = last.wire(read_object(data[: last.start] + data[last.end + 1 :]))
    except (ValueError, ApiError):
        return None
    position = session.locate_after(last.position, wire.request)
    if position is None or wire.request.messages[-1].role == "assistant":
        return None
    whole.update(data[last.end :])
    session.last_request = LastRequest(last.wire, last.start, end, last.after, whole.digest(), position)
    return wire, position


def _find_items(data: bytes, body: Json, key: str) -> tuple[int, int] | None:
    """Where the items of the list `body[key]` lie in `data`. The parser gives no offsets, so they are guessed from
    the keys around the list, and checked by parsing what is left without them."""
    keys = list(body)
    following = keys[keys.index(key) + 1 :]
    opening = re.search(rb'"%b"\s*:\s*\[' % key.encode(), data)
    after = rb",\s*" + re.escape(orjson.dumps(following[0])) if following else rb"\}\s*\Z"
    closing = opening and re.compile(rb"\]\s*" + after).search(data, opening.end())
    if not (opening and closing and isinstance(body[key], list)):
        return None
    start, end = opening.end(), len(data[: closing.start()].rstrip())
    rest = jsontext.loads_or_none(data[:start] + data[end:])
    return (start, end) if rest == body | {key: []} else None
