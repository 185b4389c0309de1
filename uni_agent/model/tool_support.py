"""Notices from a server's first answers that it cannot use tools, so that a run does not silently score 0.

vLLM and SGLang are asked before the first request (see `server`). These signs are for what that cannot show. They are
looked for only until the server has delivered one tool call.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Awaitable, Callable

import orjson

from uni_agent import jsontext
from uni_agent.errors import Fault, Kind
from uni_agent.model.dialects import Ending, Json, Reply
from uni_agent.model.refusals import Refused
from uni_agent.model.request import Request
from uni_agent.model.server import DROPS_TOOLS, HELLO, NO_PARSER, Server

_ASKS_FOR_PARSER = re.compile(r"requires --(enable-auto-tool-choice|tool-call-parser)")
_LAST_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*)</tool_call>\s*\Z", re.DOTALL)
_XML_CALL = re.compile(r"\s*<function=([^>\s]+)>.*</function>\s*", re.DOTALL)


def check_refusal(refusal: Refused) -> None:
    if _ASKS_FOR_PARSER.search(refusal.said):
        raise Fault(Kind.MODEL_TOOLS, f"{NO_PARSER}. {refusal}")


async def problem_shown_by(
    reply: Reply, request: Request, server: Server, send: Callable[[Request], Awaitable[Reply]]
) -> str | None:
    """A weak model's plain text or garbled call is no sign."""
    server.has_called |= bool(reply.calls)
    if reply.calls or reply.unreadable_calls or reply.ending is not Ending.GOOD:
        return None
    tools: list[Json] = request.settings["tools"]
    name = _unparsed_call(reply.text)
    if name and any(name == tool.get("function", tool).get("name") for tool in tools):
        return NO_PARSER
    too_short = 0 < reply.usage.prompt_tokens < (request.size + len(orjson.dumps(tools))) / 5
    if too_short and server.self_hosted and not server.sees_tools:
        server.sees_tools = await _sees_tools(request, send)
        return None if server.sees_tools else DROPS_TOOLS
    return None


def _unparsed_call(text: str) -> object:
    """The tool's name, if the text ends in a well-formed call in the Hermes or the Qwen3-Coder format."""
    if not (found := _LAST_CALL.search(text)):
        return None
    if xml := _XML_CALL.fullmatch(found[1]):
        return xml[1]
    call = jsontext.loads_or_none(found[1])
    return call.get("name") if isinstance(call, dict) and isinstance(call.get("arguments"), dict) else None


async def _sees_tools(request: Request, send: Callable[[Request], Awaitable[Reply]]) -> bool:
    """Compare the counts of three short prompts. The third shows that the counts mean anything."""
    dialect, counts = request.dialect, []
    bare = {key: value for key, value in request.settings.items() if key not in ("tools", "tool_choice")}
    longer = [{"role": "user", "content": "Hello. " * 50}]
    for settings, messages in ((bare, HELLO), (request.settings, HELLO), (bare, longer)):
        history = [orjson.dumps(dialect.items(messages))[1:-1]]
        probe = dataclasses.replace(request, settings=settings, history=history, cap=16)
        try:
            counts.append((await send(probe)).usage.prompt_tokens)
        except Fault:
            return True
        if len(counts) == 2 and counts[0] != counts[1]:
            return True
    return counts[2] == counts[0]
