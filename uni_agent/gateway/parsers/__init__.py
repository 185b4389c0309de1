"""Tool-call parsers. A parser reads one finished call; streaming is written once, in `reader`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from uni_agent import plugins
from uni_agent.errors import BadInput
from uni_agent.gateway.conversation import Call, Json

__all__ = ["Call", "ToolParser", "load_parser"]

BUILTIN = {
    "qwen3_coder": "uni_agent.gateway.parsers.qwen3_coder:Qwen3Coder",
    "qwen3_xml": "uni_agent.gateway.parsers.qwen3_coder:Qwen3Coder",
    "hermes": "uni_agent.gateway.parsers.hermes:Hermes",
}


class ToolParser(Protocol):
    start: str
    end: str

    def parse(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        """The calls in the text between `start` and `end`, or none if it is malformed. `schemas` holds each tool's
        JSON schema of parameters, by name."""


def load_parser(name: str) -> ToolParser:
    try:
        parser: ToolParser = plugins.load("parsers", name, BUILTIN)()
    except (BadInput, TypeError) as error:
        raise BadInput(f"--tool-parser: {error}") from error
    marks = [getattr(parser, mark, None) for mark in ("start", "end")]
    if not (all(mark and isinstance(mark, str) for mark in marks) and callable(getattr(parser, "parse", None))):
        raise BadInput(f"The tool parser {name} needs the strings `start` and `end`, and a method `parse`.")
    return parser
