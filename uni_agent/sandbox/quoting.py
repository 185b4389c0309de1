"""Quoting for bash, so that text from a task or a model is never run as code."""

from __future__ import annotations

from collections.abc import Mapping


def quote(text: str) -> str:
    """One word on one line. Bash cannot hold a NUL, so those are dropped."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\0", "")
    # Bash uses these two bytes as marks of its own, and mangles them unless they come as escapes.
    return "$'" + escaped.replace("\x01", "\\001").replace("\x7f", "\\177") + "'"


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {quote(f'{name}={value}')}; " for name, value in variables.items())


def encode(text: str) -> bytes:
    """UTF-8, with a stand-in for each lone surrogate, which JSON can carry and UTF-8 cannot."""
    return text.encode(errors="replace")
