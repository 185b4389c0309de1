"""Extends a prompt by the checkpoint's chat template: after the first prompt, only what a turn adds is rendered.

To get that text, a short stand-in conversation is rendered whose last reply ends in a sentinel. What follows the reply
is what the template would also write after the real one, which is checked at start-up.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from uni_agent.errors import BadInput
from uni_agent.gateway.checkpoint import Checkpoint
from uni_agent.gateway.conversation import ApiError, Call, Json, Message
from uni_agent.gateway.rendering import CALL, CALLED, QUESTION, RESULT, SENTINEL, TOOLS, Renderer
from uni_agent.gateway.vocabulary import Vocabulary

_ANSWER = Message("assistant", SENTINEL)
_NEXT = Message("user", "The last question.")
_END_OF_TEXT = re.compile(r"end_?of_?text|\beos\b", re.IGNORECASE)  # it ends a document, which leaves a turn open


class Ending(NamedTuple):
    """What follows the sentinel in a reply that the conversation goes on from."""

    tail: str  # the rest of the reply, such as a call's closing tags
    token: str  # the control token after that. It closes the reply, or it opens the next message


class Template:
    """Raises BadInput for a template whose turns cannot be appended to sampled tokens."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.vocabulary = Vocabulary(checkpoint)
        self.warnings: list[str] = []
        control = self.vocabulary.control
        eos = checkpoint.named_tokens.get("eos_token")
        self._stops = [token for token, number in control.items() if token == eos or number in checkpoint.eos_ids]
        try:
            self.renderer = Renderer(checkpoint, self.vocabulary)
            self.first = self.renderer.render
            self._find_endings()
            self._check_appending()
        except (ApiError, jinja2.TemplateError) as error:
            raise BadInput(
                f"The chat template of {name} cannot be extended safely: {error}. "
                "Use another checkpoint, or give another template with --chat-template."
            ) from error
        self.stop_ids = tuple(dict.fromkeys([*(control[token] for token in self._stops), *checkpoint.eos_ids]))
        if not self.renderer.renders([QUESTION], TOOLS, CALL.name):
            self.warnings.append(
                f"The chat template of {name} ignores tools: the model will not see a request's tool definitions. "
                "Describe them in the prompt, or use a checkpoint that was trained to call tools."
            )

    def after(
        self, last_id: int | None, calls: Sequence[Call], messages: Sequence[Message], tools: list[Json], kwargs: Json
    ) -> str:
        """What follows a reply that made `calls` and whose last token was `last_id`: the reply's end if that is still
        missing, `messages`, and the next reply's opening."""
        made = [Call(call.name, CALL.arguments, call.id) for call in calls if self.renderer.shows_calls]
        reply = Message("assistant", calls=made) if made else _ANSWER
        text = self._after_reply(self.first([QUESTION, reply, *messages], TOOLS if tools else [], kwargs), reply)
        token = self.vocabulary.leading_control(text)
        if token and (
            self.vocabulary.control[token] == last_id or (token == self._answer.token and last_id in self._closers)
        ):
            return text[len(token) :]
        return text

    def written_reply(self, reply: Message, tools: list[Json]) -> tuple[str, str]:
        """A prompt, and the text with which the template has a model make the calls of `reply` to it."""
        prompt = self.first([QUESTION], tools, {})
        whole = self.first([QUESTION, reply, RESULT], tools, {})
        before, sentinel, rest = whole.rpartition(QUESTION.text)[2].rpartition(SENTINEL)
        opening = prompt.rpartition(QUESTION.text)[2]
        shared = next((at for at, pair in enumerate(zip(opening, before, strict=False)) if len(set(pair)) > 1), None)
        written = before.removeprefix(opening) if shared is None else before[_token_start(opening, shared) :]
        return prompt, written + sentinel + rest.partition(self._call.token)[0]

    def _after_reply(self, text: str, reply: Message) -> str:
        _, sentinel, rest = text.rpartition(SENTINEL)
        tail = (self._call if reply.calls else self._answer).tail
        if not (sentinel and rest.startswith(tail)):
            raise ApiError("an earlier assistant turn is left out, or does not end as it does elsewhere")
        return rest[len(tail) :]

    def _find_endings(self) -> None:
        """A checkpoint lists its stop tokens, though some leave out the one with which the template ends a reply."""
        last = self.first([QUESTION, _ANSWER], [], {}, generation_prompt=False)
        if SENTINEL not in last:
            raise ApiError("it does not show what the assistant said")
        final = self._ending(last, "")
        answer = self._ending(self.first([QUESTION, _ANSWER, _NEXT], [], {}), _NEXT.text)
        if answer is None:
            raise ApiError("no control token ends an assistant turn, so the end of a reply cannot be found")
        self._answer = self._call = answer
        thought = Message("assistant", SENTINEL, "A thought.")
        inside = self.first([QUESTION, thought], [], {}, False).partition(thought.reasoning)[2].partition(SENTINEL)[0]
        ends = [each.token for each in (final, answer) if each and each.token not in inside]
        self._stops = list(dict.fromkeys([*ends, *self._stops]))
        if self.renderer.shows_calls:
            call = self._ending(self.first(CALLED, TOOLS, {}), RESULT.text, listed_only=True)
            if call is None:
                raise ApiError("none of the checkpoint's stop tokens ends a turn with a call (see its eos_token_id)")
            self._call = call
        for token in (answer.token, self._call.token):
            if self.vocabulary.control[token] in self.vocabulary.encode(self.vocabulary.shield(token)):
                raise ApiError(f"its tokenizer cannot write {token} as plain text")
        # Stop tokens that close a reply as well as the template's own token does, such as gpt-oss's <|return|>.
        others = {each for each in self._stops if each != self._call.token and not _END_OF_TEXT.search(each)}
        self._closers = {self.vocabulary.control[each] for each in others | {final.token}} if final else set()

    def _ending(self, text: str, next_text: str, listed_only: bool = False) -> Ending | None:
        """The first stop token between the sentinel and the next message's text, or else the first control token."""
        rest = text.rpartition(SENTINEL)[2]
        rest = rest.partition(next_text)[0] if next_text else rest
        leading = None if listed_only else self.vocabulary.leading_control(rest.lstrip())
        found = [(rest.index(token), token) for token in self._stops if token in rest]
        before = rest[: min(found)[0]] if found else ""
        # A token that comes twice before the stop token is a part of tags, as Kimi K3's <|close|> is.
        if leading and not (found and (self._only_control(before) or before.count(leading) > 1)):
            found = [(rest.index(leading), leading)]
        return Ending(rest[: min(found)[0]], min(found)[1]) if found else None

    def _only_control(self, text: str) -> bool:
        text = text.strip()
        return not text or text == self.vocabulary.leading_control(text)

    def _check_appending(self) -> None:
        """Check that what we would append equals what the template gives for the whole conversation."""
        opening = [Message("user", "The first question.")]
        if self.renderer.renders([Message("system", "The rules."), *opening], [], "The rules."):
            opening.insert(0, Message("system", "The rules."))
        history = [*opening, Message("assistant", "The first answer."), Message("user", "The second question.")]
        cases: list[tuple[list[Json], Message, Message]] = [([], _ANSWER, _NEXT)]
        if self.renderer.shows_calls:
            cases += [(TOOLS, _ANSWER, _NEXT), (TOOLS, CALLED[1], RESULT)]
        for offered, reply, new in cases:
            whole = self.first([*history, reply, new], offered, {})
            added = self._after_reply(whole, reply)
            if new.text not in added:
                raise ApiError(f"a new {new.role} message does not come after the end of the turn before it")
            if added != self.after(None, reply.calls, [new], offered, {}):
                raise ApiError(f"how it writes a new {new.role} message depends on the earlier conversation")
            begun = self.first(opening, offered, {})
            if not whole.startswith("".join(begun.partition(opening[-1].text)[:2])):
                raise ApiError("it rewrites the start of the prompt as the conversation grows")


def _token_start(text: str, at: int) -> int:
    """Back to the beginning of the tag that `at` is in, if it is in one."""
    opened = text.rfind("<", 0, at)
    return opened if opened > text.rfind(">", 0, at) else at
