"""Runs in the sandbox, on mini-swe-agent's Python: its own agent, which also prints each message as it is added."""

import json
import os
import sys
import traceback
from typing import Any

from minisweagent import __version__  # type: ignore[import-not-found]
from minisweagent.agents.default import DefaultAgent  # type: ignore[import-not-found]
from minisweagent.exceptions import LimitsExceeded  # type: ignore[import-not-found]


def emit(event: dict[str, Any]) -> None:
    sys.stdout.write(f"\n{json.dumps(event, default=str)}\n")
    sys.stdout.flush()


class Agent(DefaultAgent):  # type: ignore[misc]
    def __init__(self, *args: Any, max_total_tokens: int | None, **settings: Any) -> None:
        super().__init__(*args, **settings | {"output_path": None})
        self.max_total_tokens = max_total_tokens
        self.tokens = 0
        for name in ("PYTHONPATH", "PYTHONHOME"):  # commands get the task's values back
            os.environ.pop(name, None)
            if value := os.environ.pop(f"UNI_AGENT_{name}", None):
                os.environ[name] = value
        emit({"role": "start", "version": __version__})

    def add_messages(self, *messages: dict[str, Any]) -> Any:
        for message in messages:
            extra = {key: value for key, value in message.get("extra", {}).items() if key != "raw_output"}
            if isinstance(response := extra.get("response"), dict):
                self.tokens = (response.get("usage") or {}).get("total_tokens") or self.tokens
            emit({**message, "extra": extra})
        return super().add_messages(*messages)

    def query(self) -> Any:
        if self.max_total_tokens and self.tokens >= self.max_total_tokens:
            raise LimitsExceeded({"role": "exit", "content": "", "extra": {"exit_status": "TokensExceeded"}})
        return super().query()

    def run(self, *args: Any, **kwargs: Any) -> None:
        super().run(*args, **kwargs)
        os._exit(0)  # unloading its libraries would take a second

    def handle_uncaught_exception(self, error: Exception) -> None:
        if status := getattr(error, "status_code", None):
            emit({"role": "api_error", "status": status, "content": str(error)})
        else:
            traceback.print_exc()
        os._exit(1)
