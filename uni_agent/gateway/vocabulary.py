"""Convert text to token ids and back, so that text from a conversation can never become a control token.

Both tokenizers 0.2x and 1.x are supported, because a trainer's version of transformers decides which is installed.
"""

from __future__ import annotations

import bisect
import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from uni_agent.errors import BadInput
from uni_agent.gateway.checkpoint import Checkpoint
from uni_agent.gateway.parsers.base import any_of

_MARKUP = re.compile(r"<.+>|\[.+\]|\].+\[|\uff5c.+\uff5c")
_ADDED_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Vocabulary:
    """A checkpoint's tokenizer, with a way to encode a control token's text as plain text.

    `shield` puts a random mark inside that text. The tokenizer looks for control tokens first, and so misses it. Then
    its normalizer removes the mark, and what is left is encoded as plain text.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        from tokenizers import normalizers

        tokenizer, added = _load(checkpoint)
        named = set(checkpoint.named_tokens.values())
        self.control: dict[str, int] = {}  # tokens that frame turns
        markup = []  # <think>, <tool_call> and the like, which frame parts of a turn
        for number, token in sorted(added.items()):
            text = token.content
            if token.special or text in named or text.startswith("<|") or number in checkpoint.eos_ids:
                self.control[text] = number
            elif _MARKUP.fullmatch(text):
                markup.append(text)
        shielded = {*self.control, *markup}
        if any(token.normalized and token.content in shielded for token in added.values()):
            tokenizer = _match_before_normalizing(tokenizer, shielded)
        self._control = any_of(self.control)
        self._control_or_markup = any_of(shielded)
        self._mark = secrets.token_hex(12)
        steps = [normalizers.Replace(self._mark, ""), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        if _is_version_1(tokenizer):
            tokenizer.truncation = tokenizer.padding = None
            self._tokenizer = tokenizer.compile()
            self._encode_batch = self._tokenizer.encode_batch
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
            self._tokenizer = tokenizer
            self._encode_batch = tokenizer.encode_batch_fast

    def shield(self, value: Any, markup: bool = False) -> Any:
        """Make the control tokens in the strings of `value` plain text. With `markup`, also <think> and the like."""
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
        # The batch call releases the interpreter's lock, which the single call of 0.2x does not.
        ids: list[int] = self._encode_batch([text], add_special_tokens=False)[0].ids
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
        self._tokens = self._characters = 0
        self._earlier: tuple[list[int], int] = ([], 0)  # the context before the last step, and where its text began

    def feed(self, ids: Sequence[int]) -> str:
        if not ids:
            return ""
        self._waiting += ids
        text = self._decode(self._context + self._waiting)
        unfinished = text.endswith("\ufffd")
        if unfinished and len(self._waiting) < 32:
            return ""
        fresh = text[self._given : len(text) - unfinished]
        self._earlier = self._context, self._characters - self._given
        self._tokens += len(self._waiting)
        self._characters += len(fresh)
        self._context, self._waiting = self._waiting, []
        self._given = len(self._decode(self._context)) - unfinished
        return fresh

    def tokens_until(self, characters: int) -> int:
        """How many tokens it takes to write so many characters, the last of which `feed` has just returned."""
        (before, start), step = self._earlier, self._context
        wanted = self._decode(before + step)[: characters - start]
        needed = bisect.bisect(
            range(len(step)), False, key=lambda n: self._decode(before + step[:n]).startswith(wanted)
        )
        return self._tokens - len(step) + needed

    def flush(self) -> str:
        return self._decode(self._context + self._waiting)[self._given :]


def _load(checkpoint: Checkpoint) -> tuple[Any, dict[int, Any]]:
    """The checkpoint's tokenizer, still editable, and its added tokens by id."""
    from tokenizers import AddedToken, Tokenizer, __version__

    try:
        tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_file))
        added = _added_tokens(tokenizer)
    except Exception as error:  # the library raises no narrower type
        raise BadInput(
            f"Cannot load {checkpoint.tokenizer_file} with tokenizers {__version__}: {error}. "
            "Download the checkpoint again, or install the version of tokenizers that saved it."
        ) from error
    # As in transformers, tokenizer_config.json may add tokens that tokenizer.json lacks.
    known = {token.content for token in added.values()}
    listed = checkpoint.tokenizer_config.get("added_tokens_decoder") or {}
    try:
        lacking = [
            AddedToken(token["content"], **{flag: token[flag] for flag in _ADDED_FLAGS if flag in token})
            for _, token in sorted(listed.items(), key=lambda item: int(item[0]))
            if token["content"] not in known
        ]
        tokenizer.add_tokens(lacking)
        return tokenizer, _added_tokens(tokenizer) if lacking else added
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        file = checkpoint.tokenizer_file.with_name("tokenizer_config.json")
        raise BadInput(f"{file}: 'added_tokens_decoder' is malformed. Download the checkpoint again.") from error


def _match_before_normalizing(tokenizer: Any, texts: set[str]) -> Any:
    """A copy that looks for these added tokens before the normalizer has removed the marks of `shield`."""
    description = json.loads(tokenizer.to_str())  # in 0.2x, `add_tokens` cannot change a special token's flags
    for token in description["added_tokens"]:
        if token["content"] in texts:
            token["normalized"] = False
    return tokenizer.from_str(json.dumps(description))


def _is_version_1(tokenizer: Any) -> bool:
    """In 1.x a Tokenizer is only a description, and what `compile` returns does the work."""
    return hasattr(tokenizer, "compile")


def _added_tokens(tokenizer: Any) -> dict[int, Any]:
    return dict(tokenizer.compile().added_tokens if _is_version_1(tokenizer) else tokenizer.get_added_tokens_decoder())
