"""Chooses a checkpoint's tool parser, by having each read a call as the chat template writes it."""

from __future__ import annotations

from uni_agent.errors import BadInput
from uni_agent.gateway.conversation import Call, Json, Message
from uni_agent.gateway.parsers import BUILTIN, DISTINCT, FROM_CHECKPOINT, load_parser
from uni_agent.gateway.parsers.base import Parser
from uni_agent.gateway.rendering import CALL, SENTINEL
from uni_agent.gateway.template import Template

_PROPERTIES = {"count": {"type": "integer", "description": "N."}, "text": {"type": "string", "description": "Text."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES}
_TOOLS = [{"type": "function", "function": {"name": CALL.name, "description": "A tool.", "parameters": _PARAMETERS}}]
_ARGUMENTS: Json = {"count": 2, "text": SENTINEL}


def choose_parser(template: Template, asked: str | None, default: str, model_path: str) -> str:
    """`default` is for a template that shows no calls. A user's own parser is not checked, since the prompt may teach
    the model another format than the template's."""
    if asked and asked not in FROM_CHECKPOINT and (asked not in BUILTIN or not template.renderer.shows_calls):
        return asked
    if not template.renderer.shows_calls:
        return default
    reply = Message("assistant", calls=[Call(CALL.name, _ARGUMENTS, CALL.id)])
    prompt, written = template.written_reply(reply, _TOOLS)
    if asked and asked in BUILTIN and _reads(load_parser(asked), prompt, written):
        return asked
    fitting = next((name for name in DISTINCT if _reads(load_parser(name), prompt, written)), None)
    if fitting is None:
        raise BadInput(
            f"No built-in tool parser reads calls as the chat template of {model_path} writes them: "
            f"{written.replace(SENTINEL, 'text')[:400]!r}. Give --tool-parser a parser of your own, as module:Class."
        )
    if asked in BUILTIN:
        raise BadInput(
            f"The tool parser {asked} cannot read calls as the chat template of {model_path} writes them, so no tool "
            f"would run. Use {fitting}, or leave out --tool-parser."
        )
    return fitting


def _reads(parser: Parser, prompt: str, written: str) -> bool:
    """The block's own tags must be the parser's: one that reads the call only as a sloppy one does not fit."""
    reader = parser.reader(_TOOLS, parser.opens_reasoning(prompt))
    events = reader.feed(written) + reader.finish(cut=False)
    calls = [(event.name, event.arguments) for event in events if isinstance(event, Call)]
    text = "".join(event.text for event in events if not isinstance(event, Call) and event.kind == "text")
    return calls == [(CALL.name, _ARGUMENTS)] and not text.replace(parser.think[1], "").strip()
