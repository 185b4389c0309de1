"""Sends the log messages of a gateway or a Ray worker to the process that started it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

MAX_MESSAGE = 8000


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[int, str], object]) -> None:
        super().__init__(logging.WARNING)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # the other process has gone
            self._send(record.levelno, self.format(record)[-MAX_MESSAGE:].encode(errors="replace").decode())


def forward_log(send: Callable[[int, str], object]) -> None:
    """Call `send(level, message)` for each warning and error of the logger `uni_agent`."""
    logging.getLogger("uni_agent").addHandler(_Forwarder(send))
