"""Find a task, agent, tool, provider or parser by name: built in, by entry point, or as `package.module:Class`."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from uni_agent.errors import BadInput, choices

imported: set[str] = set()  # the modules found so far, which Ray workers need too


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def load(group: str, name: str, builtin: Mapping[str, str]) -> Any:
    """The object called `name`. Entry points of the group `uni_agent.<group>` add to `builtin`."""
    if name in builtin:
        return _import_builtin(builtin[name])
    if is_import_path(name):
        return _import(name)
    from importlib.metadata import entry_points

    installed = {point.name: point.value for point in entry_points(group=f"uni_agent.{group}")}
    if name not in installed:
        raise BadInput(f"unknown name '{name}'. {choices(name, {*builtin, *installed})}")
    return _import(installed[name])


def load_class(group: str, name: str, builtin: Mapping[str, str], base: type) -> Any:
    found = load(group, name, builtin)
    if name in builtin:
        return found
    if not isinstance(found, type) or not issubclass(found, base):
        raise BadInput(f"'{name}' is not a subclass of {base.__name__}. Derive it from that class.")
    if inspect.isabstract(found):
        raise BadInput(f"'{name}' lacks the methods {', '.join(sorted(vars(found)['__abstractmethods__']))}. Add them.")
    return found


@functools.cache
def _import_builtin(path: str) -> Any:
    """Each rollout looks up a dozen of these."""
    return _import(path)


def _import(path: str) -> Any:
    module, _, attribute = path.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise BadInput(f"cannot load '{path}': {error}. Install its package, or put it on PYTHONPATH.") from None
    imported.add(module)
    return found
