"""What a Dockerfile says of the container's start. Providers start every image as root, with no entry point."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
import shlex
from collections.abc import Iterator

from uni_agent.schema import Config

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
_HEREDOC = re.compile(r"""(?<![<\w])<<-?["']?([A-Za-z_]\w*)""")


class Start(Config):
    workdir: str | None = None
    user: str = ""
    entrypoint: tuple[str, ...] = ()


def start_of(dockerfile: str) -> Start:
    """Of the last stage. A variable that only a base image sets stays as it is written."""
    stages: dict[str, Start] = {}
    variables: dict[str, str] = {}
    name, start = "", Start()
    for verb, text in _instructions(dockerfile):
        value = _expand(text, variables)
        if verb == "FROM":
            words = [word for word in value.lower().split() if not word.startswith("--")] or [""]
            stages[name] = start
            name, start = words[-1] if len(words) > 1 else "", stages.get(words[0], Start())
        elif verb in ("ARG", "ENV"):
            variables |= _assignments(value)
        elif verb == "WORKDIR":
            start = start.model_copy(update={"workdir": posixpath.join(start.workdir or "/", value.strip("\"'"))})
        elif verb == "USER":
            start = start.model_copy(update={"user": value.strip("\"'").partition(":")[0]})
        elif verb == "ENTRYPOINT":
            start = start.model_copy(update={"entrypoint": _command(text)})
    return start


def _expand(text: str, variables: dict[str, str]) -> str:
    """Cut to a length that no path or name has, since each line could double it."""
    return _VARIABLE.sub(lambda found: variables.get(found[1] or found[2]) or found[3] or found[0], text[:8192])[:8192]


def _instructions(dockerfile: str) -> Iterator[tuple[str, str]]:
    lines = (line for line in dockerfile.splitlines() if line.strip() and not line.lstrip().startswith("#"))
    for line in lines:
        while line.rstrip().endswith("\\"):
            line = line.rstrip()[:-1] + next(lines, "")
        verb, text, *_ = [*line.split(None, 1), "", ""]
        yield verb.upper(), text.strip()
        for end in _HEREDOC.findall(text) if verb.upper() in ("RUN", "COPY", "ADD") else ():
            if re.search(rf"^\s*{end}\s*$", dockerfile, re.MULTILINE):
                next((body for body in lines if body.strip() == end), None)


def _assignments(text: str) -> dict[str, str]:
    try:
        words = shlex.split(text)
    except ValueError:
        return {}
    if len(words) > 1 and "=" not in words[0]:
        return {words[0]: " ".join(words[1:])}
    return dict(word.split("=", 1) for word in words if "=" in word)


def _command(text: str) -> tuple[str, ...]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(text), list):
            return tuple(str(word) for word in words if words != [""])
    return ("/bin/sh", "-c", text)
