"""Load YAML that users wrote. Its size is limited, repeated keys are refused, and environment values stay text."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import yaml

from uni_agent.errors import BadInput
from uni_agent.files import MAX_DEPTH, open_input

MAX_BYTES = 8 << 20
MAX_NODES = 200_000  # with aliases expanded
TEXT = "tag:yaml.org,2002:str"
NO_BREAK_SPACE = re.compile(r"(^ *|[:-])\xa0", re.MULTILINE)  # as in text copied from a web page
# YAML would read `off` as false and `1.10` as 1.1.
MAPPINGS_OF_TEXT = ("env_vars", "extra_env")
TEXT_KEYS = ("api_key", "model_name", "image", "instance_id", "version")


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_yaml(path: str | Path) -> Any:
    with open_input(path) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Is it the right file?")
    try:
        return parse_yaml(data.decode(json.detect_encoding(data)), str(path))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def parse_yaml(text: str, name: str) -> Any:
    """Errors give the line and never quote it, since it may hold a key."""
    try:
        loader = _Loader(text.rstrip("\x1a"))
        documents = []
        while loader.check_node():
            if (node := loader.get_node()) is not None and not node.tag.endswith(":null"):
                documents.append(node)
        if len(documents) > 1:
            raise _problem(documents[1], "a second document starts here; put all entries in one list")
        if not documents:
            return None
        _prepare(documents[0])
        return loader.construct_document(documents[0])
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces." if "\\t" in str(error.problem) else "Check the indentation and quotes there."
        if odd := NO_BREAK_SPACE.search(text):
            hint += f" Line {text.count(chr(10), 0, odd.end()) + 1} has a no-break space: type a plain one."
        raise BadInput(
            f"{name}{line}: not valid YAML: {error.problem}.{f' {hint}' if not error.note else ''}"
        ) from None
    except RecursionError:
        raise BadInput(f"{name}: nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"{name}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _prepare(root: yaml.Node) -> None:
    stack, seen = [(root, 0)], 0
    while stack:
        node, depth = stack.pop()
        if (seen := seen + 1) > MAX_NODES:
            raise _problem(node, f"with its aliases expanded it has more than {MAX_NODES} values")
        if depth > MAX_DEPTH:
            raise _problem(node, f"it is nested more than {MAX_DEPTH} deep")
        if node.tag.rpartition(":")[2] in ("binary", "set", "omap", "pairs"):
            raise _problem(node, "only text, numbers, lists and mappings are allowed")
        if isinstance(node, yaml.ScalarNode):
            _join_surrogates(node)
        elif isinstance(node, yaml.SequenceNode):
            stack += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            _prepare_mapping(node)
            stack += [(value, depth + 1) for _, value in node.value]


def _prepare_mapping(node: yaml.MappingNode) -> None:
    names = set()
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem(key, "a key must be plain text; quote a value that starts with a brace")
        _join_surrogates(key)
        if key.value == "<<":
            continue
        if key.value in names:
            raise _problem(key, f"the key '{key.value}' is given twice; remove one")
        names.add(key.value)
        key.tag = TEXT
        if key.value in TEXT_KEYS and not value.tag.endswith(":null"):
            _as_text(value)
        elif key.value in MAPPINGS_OF_TEXT and isinstance(value, yaml.MappingNode):
            for _, setting in value.value:
                _as_text(setting)


def _join_surrogates(node: yaml.ScalarNode) -> None:
    """A config that was written as JSON spells an emoji as two escapes, which PyYAML leaves apart."""
    try:
        node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise _problem(node, "a \\u escape is half of a character; type the character itself") from None


def _as_text(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode):
        node.tag = TEXT


def _problem(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark, note="needs no further hint")
