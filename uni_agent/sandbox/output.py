"""Keeping the start and the end of output that may be of any length."""

from __future__ import annotations


class HeadTail:
    """Keeps the first and the last `limit / 2` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = bytearray()
        self.total = 0

    def add(self, data: bytes) -> None:
        self.total += len(data)
        self._kept += data
        if len(self._kept) > 2 * self._limit:
            self._trim()

    def _trim(self) -> None:
        head = self._limit // 2
        del self._kept[head : len(self._kept) - (self._limit - head)]

    @property
    def cut(self) -> bool:
        return self.total > self._limit

    def value(self) -> bytes:
        if not self.cut:
            return bytes(self._kept)
        self._trim()
        head = self._limit // 2
        note = b"\n[... %d bytes left out ...]\n" % (self.total - self._limit)
        return bytes(self._kept[:head] + note + self._kept[head:])


def clip(text: str, limit: int) -> str:
    """The head and tail of a text that is longer than `limit` bytes."""
    kept = HeadTail(limit)
    kept.add(text.encode(errors="replace"))
    return kept.value().decode(errors="replace")
