"""How other processes see and steer a live run: through its log folder, so that it works from any machine that has it.

<run_id>.status.json   what each rollout in flight is doing. The driver rewrites it, and removes it when it ends
<run_id>.stop/         one file for each request to stop rollouts. The driver removes a file once it has acted on it
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from uni_agent.files import replacing

FORMAT_VERSION = 1
MAX_REQUEST = 1 << 20


class LiveFiles:
    def __init__(self, log_dir: Path, run_id: str) -> None:
        self._status = log_dir / f"{run_id}.status.json"
        self._requests = log_dir / f"{run_id}.stop"

    def write_status(self, running: list[dict[str, Any]]) -> None:
        with replacing(self._status, sync=False) as file:
            file.write(orjson.dumps({"format_version": FORMAT_VERSION, "time": time.time(), "running": running}))

    def read_status(self) -> list[dict[str, Any]]:
        """The rollouts in flight, with their times brought up to now."""
        try:
            status = orjson.loads(self._status.read_bytes())
        except FileNotFoundError:
            return []
        age = max(time.time() - status["time"], 0)
        return [
            each | {key: round(each[key] + age, 1) for key in ("seconds", "total_seconds")}
            for each in status["running"]
        ]

    def request_stop(self, instance_ids: list[str]) -> Path:
        self._requests.mkdir(exist_ok=True)
        with replacing(path := self._requests / f"{os.urandom(8).hex()}.json") as file:
            file.write(orjson.dumps({"format_version": FORMAT_VERSION, "instance_ids": instance_ids}))
        return path

    def take_stop_requests(self) -> Iterator[str]:
        for path in self._requests.glob("[!.]*.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
                path.unlink()
                yield from map(str, orjson.loads(file.read(MAX_REQUEST))["instance_ids"])

    def remove(self) -> None:
        shutil.rmtree(self._requests, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._status.unlink()
