"""Search the conversations of a run. Each request does a short part of the work, and says where the next one starts."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson

from uni_agent.errors import BadInput
from uni_agent.results import layout
from uni_agent.results.folder import open_inside

SECONDS_PER_REQUEST = 0.25
MATCHES_PER_REQUEST = 50
LONGEST_TEXT = 1000
LARGEST_FILE = 128 << 20
CONTEXT = 80  # characters shown on each side of a match
# Terminal escape sequences. static/ansi.js removes the same ones, so both searches see the text that a page shows.
ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])?")


def search(log_dir: Path, log_ids: Sequence[str], text: str, start: int) -> dict[str, Any]:
    """Look for `text`, in upper or lower case, in the rollouts from number `start` on."""
    if not 0 < len(text) <= LONGEST_TEXT:
        raise BadInput(f"The text to find must have from 1 to {LONGEST_TEXT:,} characters.")
    deadline, matches, unread, searched = time.monotonic() + SECONDS_PER_REQUEST, [], 0, start
    for log_id in log_ids[start:]:
        searched += 1
        try:
            if match := _match(_read(log_dir, log_id), text):
                matches.append({"log_id": log_id, **match})
        except FileNotFoundError:
            pass  # it has not started, or its agent never replied
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            unread += 1
        if len(matches) == MATCHES_PER_REQUEST or time.monotonic() > deadline:
            break
    return {"matches": matches, "unread": unread, "searched": searched, "total": len(log_ids)}


def _read(log_dir: Path, log_id: str) -> str:
    with open_inside(log_dir, log_id, layout.TRAJECTORY) as file:
        if file.seek(0, 2) > LARGEST_FILE:
            raise ValueError("too large to search")
        file.seek(0)
        return file.read().decode(errors="replace")


def _match(trajectory: str, text: str) -> dict[str, Any] | None:
    """How often the text occurs, and its first occurrence with what surrounds it."""
    folded = trajectory.casefold()
    if orjson.dumps(text).decode()[1:-1].casefold() not in folded and r"\u001b" not in folded:
        return None  # most files need not be parsed, but an escape sequence may stand in the middle of a match
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    found = (match for step in orjson.loads(trajectory)["steps"] for match in _matches_in(step, pattern))
    if not (first := next(found, None)):
        return None
    (start, end), whole = first.span(), first.string
    excerpt = [whole[max(0, start - CONTEXT) : start], first[0], whole[end : end + CONTEXT]]
    return {"count": 1 + sum(1 for _ in found), "excerpt": excerpt}


def _matches_in(step: dict[str, Any], pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
    calls = [[call.get("function_name"), call.get("arguments")] for call in step.get("tool_calls") or ()]
    results = [result.get("content") for result in (step.get("observation") or {}).get("results") or ()]
    for text in _strings([step.get("reasoning_content"), step.get("message"), calls, results]):
        yield from pattern.finditer(ESCAPES.sub("", text))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
