"""Text to token ids and back, where text from a conversation cannot become a control token."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from uni_agent.errors import BadInput
from uni_agent.gateway.checkpoint import Checkpoint

_MARKUP = re.compile(r"<.+>|\[.+\]")
_ADDED_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Vocabulary:
    """`shield` puts a random mark inside each control token's text. The tokenizer looks for control tokens first, and
    so misses these; then its normalizer takes the marks out, and what is left is encoded as the plain text it was."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        from tokenizers import AddedToken, normalizers

        self._tokenizer = tokenizer = _load(checkpoint)
        added = tokenizer.get_added_tokens_decoder()
        named = set(checkpoint.named_tokens.values())
        self.control: dict[str, int] = {}  # tokens that frame turns
        markup = []  # <think>, <tool_call> and the like, which frame parts of a turn
        for number, token in added.items():
            text = token.content
            if token.special or text in named or text.startswith("<|") or number in checkpoint.eos_ids:
                self.control[text] = number
            elif _MARKUP.fullmatch(text):
                markup.append(text)
            else:
                continue
            if token.normalized:  # it would be looked for after the marks are gone
                flags = {flag: getattr(token, flag) for flag in _ADDED_FLAGS} | {"normalized": False}
                tokenizer.add_tokens([AddedToken(text, **flags)])
        self._control = _any_of(self.control)
        self._control_or_markup = _any_of([*self.control, *markup])
        self._mark = secrets.token_hex(12)
        steps = [normalizers.Replace(self._mark, ""), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def shield(self, value: Any, markup: bool = False) -> Any:
        """`value`, with control tokens in its strings made plain text, and with `markup` those tokens too."""
        if isinstance(value, str):
            pattern = self._control_or_markup if markup else self._control
            return pattern.sub(lambda found: found[0][0] + self._mark + found[0][1:], value)
        if isinstance(value, dict):
            return {self.shield(key, markup): self.shield(item, markup) for key, item in value.items()}
        return [self.shield(item, markup) for item in value] if isinstance(value, list) else value

    def leading_control(self, text: str) -> str | None:
        found = self._control.match(text)
        return found[0] if found else None

    def encode(self, text: str) -> list[int]:
        # The batch call releases the interpreter's lock, and for one text stays on this thread.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text


class Decoder:
    """Decodes a reply as its tokens come. A character whose bytes span tokens waits for its last one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._decode = vocabulary.decode
        self._context: list[int] = []  # the tokens just before, since some decoders treat a first token differently
        self._waiting: list[int] = []
        self._given = 0

    def feed(self, ids: Sequence[int]) -> str:
        if not ids:
            return ""
        self._waiting += ids
        text = self._decode(self._context + self._waiting)
        unfinished = text.endswith("\ufffd")
        if unfinished and len(self._waiting) < 32:
            return ""
        fresh = text[self._given : len(text) - unfinished]
        self._context, self._waiting = self._waiting, []
        self._given = len(self._decode(self._context)) - unfinished
        return fresh

    def flush(self) -> str:
        return self._decode(self._context + self._waiting)[self._given :]


def _load(checkpoint: Checkpoint) -> Any:
    from tokenizers import AddedToken, Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_file))
    except Exception as error:  # the library raises no narrower type
        raise BadInput(f"Cannot load {checkpoint.tokenizer_file}: {error}. Download the checkpoint again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # As in transformers, tokenizer_config.json may add tokens that tokenizer.json lacks.
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    listed = checkpoint.tokenizer_config.get("added_tokens_decoder") or {}
    try:
        for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
            if token["content"] not in known:
                flags = {flag: token[flag] for flag in _ADDED_FLAGS if flag in token}
                tokenizer.add_tokens([AddedToken(token["content"], **flags)])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        file = checkpoint.tokenizer_file.with_name("tokenizer_config.json")
        raise BadInput(f"{file}: 'added_tokens_decoder' is malformed. Download the checkpoint again.") from error
    return tokenizer


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
