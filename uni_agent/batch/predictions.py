"""Reads a predictions file in any of the three forms that the SWE-bench harness takes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import orjson

from uni_agent import files
from uni_agent.errors import BadInput

MAX_BYTES = 1 << 30


class Predictions:
    def __init__(self, path: str) -> None:
        self.patches: dict[str, bytes] = {}
        self.model: str | None = None
        for place, entry in _entries(path):
            self._add(entry, f"{path}, {place}")
        if not self.patches:
            raise BadInput(f"{path} has no predictions. Check that it is the right file.")
        hashes = {name: hashlib.sha256(patch).hexdigest() for name, patch in self.patches.items()}
        self.sha256 = hashlib.sha256(orjson.dumps(hashes, option=orjson.OPT_SORT_KEYS)).hexdigest()

    def _add(self, entry: Any, place: str) -> None:
        if not isinstance(entry, dict) or not isinstance(name := entry.get("instance_id"), str):
            raise BadInput(f"{place}: `instance_id` is missing. Each prediction has that and `model_patch`, as text.")
        if "model_patch" not in entry or not isinstance(patch := entry["model_patch"] or "", str):
            raise BadInput(f"{place}: `model_patch` is missing or is not text. For no change, give an empty text.")
        if name in self.patches:
            raise BadInput(f"{place}: this is the second prediction for '{name}'. Keep one, or grade two files.")
        self.patches[name] = (patch.removesuffix("\n") + "\n").encode() if patch.strip() else b""
        if isinstance(model := entry.get("model_name_or_path"), str):
            self.model = self.model or model


def _entries(path: str) -> Iterator[tuple[str, Any]]:
    with files.open_input(path) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB. Split it.")
    try:
        whole = orjson.loads(text := data.decode(json.detect_encoding(data)))
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except orjson.JSONDecodeError as error:
        if text.lstrip().partition("\n")[0].strip() in ("[", "{") or text.lstrip().startswith("["):
            raise BadInput(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        yield from files.read_records(path)
        return
    if isinstance(whole, dict) and "instance_id" not in whole and "model_patch" not in whole:
        for name, entry in whole.items():
            yield f"key '{name}'", {"instance_id": name, **entry} if isinstance(entry, dict) else entry
    else:
        yield from ((f"entry {at}", entry) for at, entry in enumerate(whole if isinstance(whole, list) else [whole], 1))
