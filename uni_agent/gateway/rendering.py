"""Renders a conversation with a checkpoint's chat template, in the form that this template accepts."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from uni_agent.gateway.checkpoint import Checkpoint
from uni_agent.gateway.conversation import ApiError, Call, Json, Message, new_call_id, sampled_call_id
from uni_agent.gateway.vocabulary import Vocabulary

# A made-up conversation, with which a template is tried out.
SENTINEL = "reply" + secrets.token_hex(8)
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}]
QUESTION = Message("user", "A question.")
CALL = Call("probe_tool", {"text": SENTINEL}, new_call_id())
RESULT = Message("tool", "A result.", call_id=CALL.id)
CALLED = [QUESTION, Message("assistant", calls=[CALL]), RESULT]


class Renderer:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._shield = vocabulary.shield
        self._variables = checkpoint.named_tokens
        self._plain = _compile(checkpoint.template)
        same = checkpoint.tools_template == checkpoint.template
        self._with_tools = self._plain if same else _compile(checkpoint.tools_template)
        self.shows_calls = self._shows_results = self._shows_late_system = True
        self._shows_stray_results = self._shows_user_after_result = self._takes_several_calls = True
        self._arguments_as_text = self._short_ids = self._names_in_ids = False
        self._reasoning_key = "reasoning_content"
        self._probe()

    def render(
        self, messages: Sequence[Message], tools: list[Json], kwargs: Json, generation_prompt: bool = True
    ) -> str:
        """A whole prompt, as transformers renders it."""
        variables = self._variables | self._shield(kwargs)
        variables |= {"messages": self._convert(messages), "tools": self._shield(tools) or None, "documents": None}
        try:
            return (self._with_tools if tools else self._plain).render(
                variables, add_generation_prompt=generation_prompt
            )
        except Exception as error:  # a template is a program, and can fail in any way on what a client sends
            raise ApiError(f"the chat template refused the conversation: {error}") from error

    def renders(self, messages: list[Message], tools: list[Json], *in_order: str) -> bool:
        """Whether the template accepts the conversation, and shows these texts."""
        try:
            text = self.render(messages, tools, {})
        except ApiError:
            return False
        places = [text.find(word) for word in in_order]
        return -1 not in places and places == sorted(places)

    def _probe(self) -> None:
        """Find the form in which the template takes calls, and the kinds of message that it does not show."""
        for self._arguments_as_text, self._short_ids in ((False, False), (True, False), (False, True), (False, False)):
            if self.renders(CALLED, TOOLS, SENTINEL):
                break
        else:
            self.shows_calls = False
        self._shows_results = self.renders(CALLED, TOOLS, RESULT.text)
        answer, more = Message("assistant", SENTINEL), Message("user", "More.")
        late = Message("system", "A reminder.")
        self._shows_late_system = all(
            self.renders([*before, late], [], before[-1].text, late.text)
            for before in ([QUESTION, answer, more], [QUESTION, answer])
        )
        self._shows_stray_results = self.renders([QUESTION, answer, RESULT], TOOLS, RESULT.text)
        if self.shows_calls:
            self._names_in_ids = not self.renders(CALLED, [], CALL.name) and self.renders(CALLED, [], CALL.id)
            self._shows_user_after_result = self.renders([*CALLED, more], TOOLS, more.text)
            twice = Message("assistant", calls=[CALL, replace(CALL, id=new_call_id())])
            self._takes_several_calls = self.renders([QUESTION, twice, RESULT, RESULT], TOOLS)
            thought = [QUESTION, replace(CALLED[1], reasoning="A thought."), RESULT]
            for self._reasoning_key in ("reasoning_content", "reasoning", "thinking", "reasoning_content"):
                if self.renders(thought, TOOLS, "A thought."):
                    break

    def _convert(self, messages: Sequence[Message]) -> list[Json]:
        """A message that the template has no place for becomes a user message, or joins the one before it."""
        out: list[Json] = []
        called: dict[str, Json] = {}  # by the client's id, what a call's result is to show of it
        after_calls = False
        for message in messages:
            role, last = message.role, out[-1]["role"] if out else None
            late_system = role == "system" and bool(out) and not self._shows_late_system
            # Tool results and user messages carry text from outside, so not even <tool_call> is a token there.
            text = self._shield(message.text, markup=role in ("user", "tool"))
            if late_system and len(out) == 1 and last == "system":
                out[0]["content"] += "\n\n" + text
                continue
            if late_system or (
                role == "tool" and not (self._shows_results and (after_calls or self._shows_stray_results))
            ):
                role = "user"
            after_calls = bool(message.calls) or (after_calls and role == "tool")
            if role == "user" and last == "tool" and not self._shows_user_after_result:
                out[-1]["content"] += "\n\n" + text
            elif message.joined and last == role:
                out[-1]["content"] += "\n" + text
            elif role == "assistant":
                for call in message.calls:
                    called[call.id] = {"tool_call_id": self._id(call, len(called)), "name": call.name}
                out += self._replies(message, text, [self._call(call, called[call.id]) for call in message.calls])
            elif role == "tool":
                more = called.get(message.call_id) or {"tool_call_id": message.call_id, "name": ""}
                out.append({"role": role, "content": text} | self._shield(more))
            else:
                out.append({"role": role, "content": text})
        return out

    def _replies(self, message: Message, text: str, calls: list[Json]) -> Iterator[Json]:
        reply: Json = {"role": "assistant", "content": text}
        # gpt-oss's template shows the text beside a call as reasoning, and refuses to be given both.
        if message.reasoning and not (self._reasoning_key == "thinking" and text and message.calls):
            reply[self._reasoning_key] = self._shield(message.reasoning)
        if self._takes_several_calls or not calls:
            yield reply | ({"tool_calls": calls} if calls else {})
        else:
            yield from (reply | {"tool_calls": [call]} for call in calls)

    def _call(self, call: Call, shown: Json) -> Json:
        arguments = json.dumps(call.parsed(), ensure_ascii=False) if self._arguments_as_text else call.parsed()
        function = {"name": call.name, "arguments": arguments}
        made: Json = self._shield({"id": shown["tool_call_id"], "type": "function", "function": function})
        return made

    def _id(self, call: Call, number: int) -> str:
        """Kimi's templates show the tool's name only in the id, and Mistral's older ones insist on nine characters."""
        shown = sampled_call_id(call.id)
        if self._names_in_ids and call.name not in shown:
            return f"functions.{call.name}:{number}"
        return shown[-9:].rjust(9, "0") if self._short_ids else shown


class _Generation(jinja2.ext.Extension):
    """Training templates mark the assistant's text with {% generation %}, which prints its body."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile(source: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source)
