"""Renders the checkpoint's chat template: the whole first prompt, and after that only the text that a turn adds."""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from uni_agent.errors import BadInput
from uni_agent.gateway.checkpoint import Checkpoint
from uni_agent.gateway.conversation import ApiError, Call, Json, Message
from uni_agent.gateway.vocabulary import Vocabulary

SENTINEL = "reply" + secrets.token_hex(8)
_QUESTION = Message("user", "A question.")


def _tool(name: str) -> Json:
    parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


_PLACEHOLDER_TOOLS = [_tool("placeholder")]


class Template:
    """Raises BadInput for a template whose turns cannot be appended to sampled tokens."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.vocabulary = Vocabulary(checkpoint)
        self.warnings: list[str] = []
        self.written_call = ""  # a turn with a call, as the template writes it, if it can
        self._variables = checkpoint.named_tokens
        self._renders_calls = self._renders_results = self._renders_late_system = True
        try:
            self._plain = _compile(checkpoint.template)
            same = checkpoint.tools_template == checkpoint.template
            self._with_tools = self._plain if same else _compile(checkpoint.tools_template)
            self._end_token = self._find_end_token()
            self._probe(name)
            self._check_appending()
        except (ApiError, jinja2.TemplateError) as error:
            raise BadInput(
                f"The chat template of {name} cannot be extended safely: {error}. "
                "Use another checkpoint, or give another template with --chat-template."
            ) from error
        self.end_token_id = self.vocabulary.control[self._end_token]
        eos = self.vocabulary.control.get(self._variables.get("eos_token", ""), self.end_token_id)
        self.stop_ids = tuple(dict.fromkeys([self.end_token_id, eos, *checkpoint.eos_ids]))

    def first(
        self, messages: Sequence[Message], tools: list[Json], kwargs: Json, generation_prompt: bool = True
    ) -> str:
        """A whole prompt, as transformers renders it."""
        shield = self.vocabulary.shield
        variables = self._variables | shield(kwargs)
        variables |= {"messages": self._convert(messages), "tools": shield(tools) or None, "documents": None}
        try:
            return (self._with_tools if tools else self._plain).render(
                variables, add_generation_prompt=generation_prompt
            )
        except Exception as error:  # a template is a program, and can fail in any way on what a client sends
            raise ApiError(f"the chat template refused the conversation: {error}") from error

    def after(self, calls: Sequence[Call], messages: Sequence[Message], tools: list[Json], kwargs: Json) -> str:
        """What follows the closing token of a reply that made `calls`: `messages`, and the next reply's opening."""
        made = [Call(call.name, {"text": SENTINEL}, call.id) for call in calls if self._renders_calls]
        placeholder = [_QUESTION, Message("assistant", "" if made else SENTINEL, calls=made), *messages]
        return self._after_sentinel(self.first(placeholder, _PLACEHOLDER_TOOLS if tools else [], kwargs))

    def _after_sentinel(self, text: str) -> str:
        _, sentinel, rest = text.rpartition(SENTINEL)
        _, end_token, rest = rest.partition(self._end_token)
        if not (sentinel and end_token):
            raise ApiError(f"an earlier assistant turn is left out, or does not end in {self._end_token}")
        return rest

    def _convert(self, messages: Sequence[Message]) -> list[Json]:
        out: list[Json] = []
        names: dict[str, str] = {}
        for message in messages:
            role = message.role
            late_system = role == "system" and bool(out) and not self._renders_late_system
            # Tool results and user messages carry text from outside, so not even <tool_call> is a token there.
            text = self.vocabulary.shield(message.text, markup=role in ("user", "tool"))
            if late_system and len(out) == 1 and out[0]["role"] == "system":
                out[0]["content"] += "\n\n" + text
                continue
            if late_system or (role == "tool" and not self._renders_results):
                role = "user"
            if message.joined and out and out[-1]["role"] == role:
                out[-1]["content"] += "\n" + text
                continue
            more: Json = {"reasoning_content": message.reasoning} if message.reasoning else {}
            if message.calls:
                names |= {call.id: call.name for call in message.calls}
                more["tool_calls"] = [
                    {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.parsed()}}
                    for call in message.calls
                ]
            if role == "tool":
                more |= {"tool_call_id": message.call_id, "name": names.get(message.call_id, "")}
            out.append({"role": role, "content": text} | self.vocabulary.shield(more))
        return out

    def _find_end_token(self) -> str:
        text = self.first([_QUESTION, Message("assistant", SENTINEL)], [], {}, generation_prompt=False)
        if SENTINEL not in text:
            raise ApiError("it does not show what the assistant said")
        end_token = self.vocabulary.leading_control(text.rpartition(SENTINEL)[2].lstrip())
        if end_token is None:
            raise ApiError("no control token ends an assistant turn, so the end of a reply cannot be found")
        if self.vocabulary.control[end_token] in self.vocabulary.encode(self.vocabulary.shield(end_token)):
            raise ApiError(f"its tokenizer cannot write {end_token} as plain text")
        return end_token

    def _renders(self, messages: list[Message], tools: list[Json], *in_order: str) -> bool:
        try:
            text = self.first(messages, tools, {})
        except ApiError:
            return False
        places = [text.find(word) for word in in_order]
        return -1 not in places and places == sorted(places)

    def _probe(self, name: str) -> None:
        """Find which kinds of message the template renders. The others will be given to it as user messages."""
        tools, call = [_tool("probe_tool")], Call("probe_tool", {"text": SENTINEL}, "abcdefghi")
        called = [_QUESTION, Message("assistant", calls=[call]), Message("tool", "A result.", call_id=call.id)]
        late = [_QUESTION, Message("assistant", SENTINEL), Message("user", "More."), Message("system", "A reminder.")]
        self._renders_results = self._renders(called, tools, "A result.")
        self._renders_calls = self._renders(called, tools, SENTINEL)
        if self._renders_calls:
            self.written_call = self.first(called, tools, {}).rpartition(_QUESTION.text)[2]
        self._renders_late_system = self._renders(late, [], "More.", "A reminder.")
        if not self._renders([_QUESTION], tools, "probe_tool"):
            self.warnings.append(
                f"The chat template of {name} ignores tools: the model will not see a request's tool definitions. "
                "Describe them in the prompt, or use a checkpoint that was trained to call tools."
            )

    def _check_appending(self) -> None:
        """Check that what we would append equals what the template gives for the whole conversation."""
        tools, call = [_tool("probe_tool")], Call("probe_tool", {"text": SENTINEL}, "abcdefghi")
        opening = [Message("user", "The first question.")]
        if self._renders([Message("system", "The rules."), *opening], [], "The rules."):
            opening.insert(0, Message("system", "The rules."))
        history = [*opening, Message("assistant", "The first answer."), Message("user", "The second question.")]
        cases: list[tuple[list[Json], Message, Message]]
        cases = [([], Message("assistant", SENTINEL), Message("user", "The last question."))]
        if self._renders_calls:
            cases.append((tools, *cases[0][1:]))
            cases.append((tools, Message("assistant", calls=[call]), Message("tool", "A result.", call_id=call.id)))
        for offered, reply, new in cases:
            whole = self.first([*history, reply, new], offered, {})
            if new.text not in self._after_sentinel(whole):
                raise ApiError(f"a new {new.role} message does not come after the end of the turn before it")
            if self._after_sentinel(whole) != self.after(reply.calls, [new], offered, {}):
                raise ApiError(f"how it writes a new {new.role} message depends on the earlier conversation")
            begun = self.first(opening, offered, {})
            if not whole.startswith("".join(begun.partition(opening[-1].text)[:2])):
                raise ApiError("it rewrites the start of the prompt as the conversation grows")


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
