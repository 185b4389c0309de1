"""The task config file, with `--set` applied."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uni_agent.config.values import plain_value
from uni_agent.errors import BadInput
from uni_agent.yaml_files import MAPPINGS_OF_TEXT, TEXT_KEYS, parse_yaml, read_yaml


@dataclass(frozen=True)
class TaskConfigFile:
    name: str  # for error messages
    entries: dict[str, dict[str, Any]]
    set_keys: tuple[str, ...] = ()  # the dotted keys that `--set` gave, which a row cannot override

    @classmethod
    def load(cls, path: str | Path, overrides: Sequence[str] = ()) -> TaskConfigFile:
        return cls.of(read_yaml(path), str(path), overrides)

    @classmethod
    def from_any(cls, given: object, overrides: Sequence[str] = ()) -> TaskConfigFile:
        """From a path, or from the YAML's value. A TaskConfigFile is returned as it is."""
        if isinstance(given, TaskConfigFile):
            return given
        if isinstance(given, str | os.PathLike):
            return cls.load(os.fspath(given), overrides)
        return cls.of(plain_value(given, "the task config"), "the task config", overrides)

    @classmethod
    def of(cls, document: Any, path: str, overrides: Sequence[str] = ()) -> TaskConfigFile:
        listed = document if isinstance(document, list) else [document]
        if not document:
            raise BadInput(f"{path} has no entry. Start it with a line such as `- name: swe_bench`.")
        entries: dict[str, dict[str, Any]] = {}
        for number, entry in enumerate(listed, 1):
            if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
                raise BadInput(f"{path}, entry {number}: the key 'name' is missing. Add one such as `name: swe_bench`.")
            if entry["name"] in entries:
                raise BadInput(f"{path}, entry {number}: there are two entries named '{entry['name']}'. Remove one.")
            entries[entry["name"]] = _unshared(entry)
        set_keys: list[str] = []
        for override in overrides:
            keys, value = _parse_override(override)
            set_keys += [".".join(path) for path, _ in leaves(value, tuple(keys))]
            for entry in entries.values():
                _assign(entry, keys, copy.deepcopy(value))
        return cls(f"{path}{' (with --set)' if overrides else ''}", entries, tuple(dict.fromkeys(set_keys)))


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield (path, value) for each value in nested mappings that is not a mapping with keys of its own."""
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from leaves(each, (*path, key))
    else:
        yield path, value


def _unshared(value: Any) -> Any:
    """A copy in which YAML aliases no longer share one object."""
    if isinstance(value, dict):
        return {key: _unshared(each) for key, each in value.items()}
    return [_unshared(each) for each in value] if isinstance(value, list) else value


def _parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    keys = key.strip().split(".")
    if not equals or not all(keys) or len(keys) > 16:
        raise BadInput(f"--set {key[:100]}: write it as KEY=VALUE, such as --set sandbox.provider=local.")
    if keys[-2:-1] and keys[-2] in MAPPINGS_OF_TEXT:
        return keys, text
    value = parse_yaml(text, f"--set {key}")
    as_typed = keys[-1] in TEXT_KEYS and not isinstance(value, str | None)
    return keys, text if as_typed else value


def _assign(entry: dict[str, Any], keys: list[str], value: Any) -> None:
    place: Any = entry
    for depth, key in enumerate(keys):
        slot: str | int = key
        if isinstance(place, list) and key.isdecimal() and int(key) < len(place):
            slot = int(key)
        elif not isinstance(place, dict):
            kind = f"a list of {len(place)}; give an index from 0" if isinstance(place, list) else "not a mapping"
            raise BadInput(f"--set {'.'.join(keys)}: in entry '{entry['name']}', {'.'.join(keys[:depth])} is {kind}.")
        if depth == len(keys) - 1:
            place[slot] = value
        elif isinstance(place, dict) and place.get(slot) is None:
            place[slot] = {}
        place = place[slot]
