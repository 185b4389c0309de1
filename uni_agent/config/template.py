"""`prompt_template`: `{name}` stands for a text field of the row's metadata, and nothing else is evaluated."""

from __future__ import annotations

import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from uni_agent.config.models import TemplateMessage
from uni_agent.errors import choices
from uni_agent.schema import KeyProblem

ANSWER_FIELDS = frozenset({"patch", "test_patch", "solution"})
BRACES = "Write {{ and }} for literal braces."


def render(
    template: Sequence[TemplateMessage], metadata: Mapping[str, Any], hidden: Collection[str]
) -> list[dict[str, Any]]:
    messages = []
    for index, message in enumerate(template):
        try:
            messages.append({"role": message.role, "content": _fill(message.content, metadata, hidden)})
        except ValueError as error:
            raise KeyProblem(f"prompt_template.{index}.content", str(error)) from None
    return messages


def _fill(text: str, metadata: Mapping[str, Any], hidden: Collection[str]) -> str:
    try:
        pieces = list(string.Formatter().parse(text))
    except ValueError as error:
        raise ValueError(f"{error}. {BRACES}") from None
    filled = []
    for literal, name, spec, conversion in pieces:
        filled.append(literal)
        if name is None:
            continue
        if spec or conversion or not name.isidentifier():
            raise ValueError(
                f"{{{name}...}} is not a plain field name: attributes, indexes, conversions and format specs are not "
                f"allowed. {BRACES}"
            )
        if name in hidden:
            raise ValueError(f"{{{name}}} holds the answer. Remove it, or set `allow_answer_in_prompt: true`.")
        if name not in metadata:
            raise ValueError(f"the row's metadata has no field '{name}'. {choices(name, metadata)} {BRACES}")
        if not isinstance(metadata[name], str):
            raise ValueError(f"the metadata field '{name}' is not text. Store it as text, or remove {{{name}}}.")
        filled.append(metadata[name])
    return "".join(filled)
