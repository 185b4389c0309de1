"""Errors grouped by cause. Two errors have one cause if they differ only in what varies from rollout to rollout."""

from __future__ import annotations

import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from uni_agent.errors import POLICY
from uni_agent.results.record import Record

_ADVICE = {str(kind): policy.fix for kind, policy in POLICY.items()}
# Other numbers, such as a status, an error code or a version, tell causes apart.
_VARYING_PARTS = re.compile(
    r"""
      \b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b                # a UUID
    | (?<![a-z0-9])(?:0x)?(?=[a-f]*\d)[0-9a-f]{8,}\b                 # a hexadecimal id or address
    | \b(?:req|msg|chatcmpl|sb|ta)[-_][a-z0-9]{12,}                  # the id of a request or a cloud sandbox
    | /tmp[a-z0-9_]{8}\b                                             # a temporary file
    | \b(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?           # a time of day
    | (?:(?<=\w):|\b(?:port|pid)[ =]|',[ ])\d{4,7}\b                 # a port or a process id
    | \b\d[\d,.]*[ ]?(?:m?s|seconds|tokens|bytes|[KMG]i?B)\b         # a measured amount
    """,
    re.VERBOSE | re.IGNORECASE,
)


def cause_of(record: Record) -> str | None:
    """A short id that all errors of one cause share."""
    if not (record.error or record.error_kind):
        return None
    return _cause(record.error_kind, record.error or "", record.instance_id)


@functools.lru_cache(maxsize=1 << 16)  # the viewer asks again at each update of a live run
def _cause(kind: str | None, message: str, instance_id: str) -> str:
    # An image's name has the parts of an id such as "owner__repo-123" one by one.
    if names := [re.escape(name) for name in instance_id.split("__") if name and name in message]:
        message = re.sub(rf"(?<![^\W_])(?:{'|'.join(sorted(names, key=len, reverse=True))})(?![^\W_])", "*", message)
    return hashlib.sha256(ascii((kind, _VARYING_PARTS.sub("*", message))).encode()).hexdigest()[:12]


def by_kind(errors: Sequence[Record]) -> list[dict[str, Any]]:
    """Each kind of error with all of its causes, the most frequent first. Each cause has one example."""
    kinds: defaultdict[str, defaultdict[str | None, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in errors:
        kinds[record.error_kind or "unknown"][cause_of(record)].append(record)
    groups: list[dict[str, Any]] = [
        {
            "kind": kind,
            "count": sum(map(len, causes.values())),
            "mend": _ADVICE.get(kind, ""),
            "causes": [
                {"cause": cause, "count": len(same), "message": same[0].error or "", "log_id": same[0].log_id}
                for cause, same in sorted(causes.items(), key=lambda item: -len(item[1]))
            ],
        }
        for kind, causes in kinds.items()
    ]
    return sorted(groups, key=lambda group: -group["count"])
