"""Calls as JSON: <tool_call>{"name": "f", "arguments": {...}}</tool_call>."""

from __future__ import annotations

from collections.abc import Mapping

from uni_agent import jsontext
from uni_agent.gateway.conversation import Call, Json


class Hermes:
    start = "<tool_call>"
    end = "</tool_call>"

    def parse(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        try:
            call = jsontext.loads(body)
            if not isinstance(call, dict):
                return []
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = jsontext.loads(arguments)
        except ValueError:
            return []
        return [Call(name, arguments)] if name and isinstance(name, str) and isinstance(arguments, dict) else []
