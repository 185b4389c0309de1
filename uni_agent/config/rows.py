"""Read the task and the prompt from a row. Rows are untrusted data, so they may not name code or host paths."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from uni_agent.plugins import is_import_path
from uni_agent.schema import KeyProblem

TASK = "extra_info.tools_kwargs.task"
RESOURCES = ("memory_gb", "cpu", "memory", "pids", "disk_gb")
YAML_ONLY = (
    ("allow_answer_in_prompt",),
    ("agent", "model", "headers"),
    ("agent", "executable"),
    ("agent", "connection"),
    ("sandbox", "image_map"),
)
_MAPPINGS = (dict, Mapping)  # the first is far quicker to test for
ROLES = ("system", "developer", "user", "assistant", "tool")


def without_nulls(value: Any) -> Any:
    """Parquet gives every row the keys of all rows; a null there means "not set"."""
    if isinstance(value, Mapping):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list | tuple) else value


def task_of(row: Mapping[str, Any]) -> dict[str, Any]:
    task = dig(row, *TASK.split("."))
    if not isinstance(task, Mapping) or not isinstance(task.get("name"), str):
        raw = " This looks like a raw SWE-bench row: run the preprocess command on it." if "test_patch" in row else ""
        raise KeyProblem(f"{TASK}.name", f"is missing. Each row names its task there, such as 'swe_bench'.{raw}")
    cleaned: dict[str, Any] = without_nulls(task)
    _refuse_what_only_yaml_may_set(cleaned)
    return cleaned


def _refuse_what_only_yaml_may_set(task: dict[str, Any]) -> None:
    refused = [".".join(keys) for keys in YAML_ONLY if dig(task, *keys) is not None]
    refused += [
        f"{part}.{key}"
        for part, key in (("agent", "name"), ("sandbox", "provider"))
        if is_import_path(dig(task, part, key))
    ]
    if isinstance(kwargs := dig(task, "sandbox", "sandbox_kwargs"), dict):
        refused += [f"sandbox.sandbox_kwargs.{key}" for key in kwargs if key not in RESOURCES]
    if isinstance(tools := dig(task, "agent", "tools"), list):
        refused += ["agent.tools" for tool in tools if is_import_path(tool) or is_import_path(dig(tool, "name"))]
    if refused:
        raise KeyProblem(
            f"{TASK}.{refused[0]}",
            "a row may not set this: import paths, host files, HTTP headers and provider settings other than resources "
            "belong in the task config. Move it there.",
        )


def without_key(task: dict[str, Any], dotted: str) -> dict[str, Any]:
    """A copy of a row's task that lacks one key. A list on the way to that key is left out as a whole."""
    if dotted in task:  # a key of `metadata` or `extra_body` may hold a dot
        return {key: value for key, value in task.items() if key != dotted}
    first, _, rest = dotted.partition(".")
    if isinstance(task.get(first), dict):
        return {**task, first: without_key(task[first], rest)}
    return {key: value for key, value in task.items() if key != first}


def messages_of(prompt: Any) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if prompt else []
    messages = without_nulls(prompt) if prompt is not None else []
    if not isinstance(messages, list):
        raise KeyProblem("prompt", "must be a list of {role, content}.")
    for index, message in enumerate(messages):
        if dig(message, "role") not in ROLES:
            raise KeyProblem(f"prompt.{index}.role", f"must be one of {', '.join(ROLES)}.")
        if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
            raise KeyProblem(f"prompt.{index}.content", "must be text, or a list of content parts.")
    return messages


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, _MAPPINGS) else None
    return value
