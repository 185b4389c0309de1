"""Read a Dockerfile's WORKDIR, USER and ENTRYPOINT. Providers start every image as root with no entry point."""

from __future__ import annotations

import posixpath
import re

from e2b_dockerfile_utils import ShellLex, parse_dockerfile_ast

from uni_agent.errors import BadInput
from uni_agent.tasks.harbor.metadata import Startup

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
_LONGEST_VALUE = 8192  # each ENV line could double a value


def read_startup(dockerfile: str, name: str = "environment/Dockerfile") -> Startup:
    """The settings of the last build stage. A variable that only a base image sets is left as it is written."""
    try:
        return _last_stage(dockerfile)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name} is not valid: {error}. Check it with `docker build`.") from None


def _last_stage(dockerfile: str) -> Startup:
    parsed = parse_dockerfile_ast(dockerfile)
    lexer, variables, stages = ShellLex(parsed.escape_token), dict[str, str](), dict[str, Startup]()

    def expand(word: str) -> str:
        text = lexer.process_word(word)[:_LONGEST_VALUE]
        text = _VARIABLE.sub(lambda found: variables.get(found[1] or found[2]) or found[3] or found[0], text)
        return text[:_LONGEST_VALUE]

    name, stage = "", Startup()
    for line in parsed.instructions:
        match line.name, line.args:
            case "FROM", [base, *alias]:
                stages[name] = stage
                name, stage = alias[-1].lower() if alias else "", stages.get(expand(base).lower(), Startup())
            case "ARG", words:
                variables |= dict(expand(word).split("=", 1) for word in words if "=" in word[1:])
            case "ENV", words:  # a name, a value and a separator for each variable
                pairs = zip(words[::3], words[1::3], strict=True)
                variables |= {key: expand(value) for key, value in pairs}
            case "WORKDIR", [path]:
                stage = stage.model_copy(update={"workdir": posixpath.join(stage.workdir or "/", expand(path))})
            case "USER", [user]:
                stage = stage.model_copy(update={"user": expand(user).partition(":")[0]})
            case "ENTRYPOINT", words:
                command = words if line.json else ["/bin/sh", "-c", *words]
                stage = stage.model_copy(update={"entrypoint": tuple(command) if any(words) else ()})
    return stage
