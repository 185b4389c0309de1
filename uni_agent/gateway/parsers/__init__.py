"""Tool-call parsers. Each knows how one family of models writes a call; streaming is written once, in `reader`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from uni_agent import plugins
from uni_agent.errors import BadInput
from uni_agent.gateway.conversation import Call, Json
from uni_agent.gateway.parsers.base import Found, Parser, Schemas

__all__ = ["Call", "ToolParser", "load_parser"]

# Each parser, with its names in vLLM and then in verl. A checkpoint gets the first that reads its template's calls.
_NAMES = {
    "tags:Qwen3Coder": ("qwen3_coder", "qwen3_xml"),
    "json_calls:Hermes": ("hermes", "qwen3_json"),
    "tags:Glm": ("glm47", "glm45", "poolside_v1", "glm"),
    "harmony:Harmony": ("openai", "gpt-oss"),
    "tags:DeepSeekV41": ("deepseek_v41",),
    "tags:DeepSeekV4": ("deepseek_v4",),
    "tags:DeepSeekV32": ("deepseek_v32",),
    "json_calls:DeepSeekV31": ("deepseek_v31",),
    "json_calls:DeepSeekV3": ("deepseek_v3",),
    "gemma:Gemma4": ("gemma4",),
    "json_calls:Kimi": ("kimi_k2", "kimi"),
    "kimi_k3:KimiK3": ("kimi_k3",),
    "tags:MiniMax": ("minimax_m2", "minimax"),
    "minimax_m3:MiniMaxM3": ("minimax_m3",),
    "json_calls:Mistral": ("mistral",),
    "pythonic:Olmo3": ("olmo3",),
    "pythonic:Lfm2": ("lfm2",),
    "pythonic:Llama4": ("llama4_pythonic", "pythonic"),
    "json_calls:Llama": ("llama3_json", "llama4_json"),
}
BUILTIN = {name: f"{__name__}.{path}" for path, names in _NAMES.items() for name in names}
DISTINCT = [names[0] for names in _NAMES.values()]
FROM_CHECKPOINT = (None, "auto", "hf")
_MAX_ENDS = 8  # end markers tried for one call, since an argument may hold that text


class ToolParser(Protocol):
    """A user's parser."""

    start: str
    end: str

    def parse(self, body: str, schemas: Mapping[str, Json]) -> list[Call]:
        """The calls in the text between `start` and `end`, or none if it is malformed. `schemas` holds each tool's
        JSON schema of parameters, by name."""


class _UsersParser(Parser):
    def __init__(self, parser: ToolParser) -> None:
        self.start, self.end, self._parse = parser.start, parser.end, parser.parse
        super().__init__()

    def read_block(self, text: str, at: int, schemas: Schemas) -> Found | None:
        begin = after = at + len(self.start)
        for _ in range(_MAX_ENDS):
            if (end := text.find(self.end, after)) < 0:
                break
            after = end + len(self.end)
            if calls := self._parse(text[begin:end], schemas):
                return Found(calls, after, closed=True)
        return None


def check_name(name: str | None) -> None:
    """Raise BadInput for a `--tool-parser` that cannot be loaded."""
    if name and name not in FROM_CHECKPOINT:
        load_parser(name)


def load_parser(name: str) -> Parser:
    try:
        parser = plugins.load("parsers", name, BUILTIN)()
    except (BadInput, TypeError) as error:
        raise BadInput(f"--tool-parser: {error}") from error
    if isinstance(parser, Parser):
        return parser
    marks = [getattr(parser, mark, None) for mark in ("start", "end")]
    if not (all(mark and isinstance(mark, str) for mark in marks) and callable(getattr(parser, "parse", None))):
        raise BadInput(f"The tool parser {name} needs the strings `start` and `end`, and a method `parse`.")
    return _UsersParser(parser)
