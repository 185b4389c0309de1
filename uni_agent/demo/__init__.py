"""A few small bugs with real tests, as rows of the task family `command`, and a script that attempts them."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import orjson

from uni_agent.scripted import Script
from uni_agent.yaml_files import read_yaml

HERE = Path(__file__).parent
CONFIG = HERE / "task_config.yaml"


def script() -> Script:
    return Script.load(HERE / "script.yaml")


def write_rows(path: Path) -> None:
    path.write_bytes(b"".join(orjson.dumps(_row(bug)) + b"\n" for bug in read_yaml(HERE / "bugs.yaml")))


def _row(bug: dict[str, str]) -> dict[str, Any]:
    metadata = {
        "instance_id": bug["name"],
        "problem_statement": bug["issue"],
        "setup": _write(bug["file"], bug["code"]),
        # The tests stay outside /testbed, and `-I` keeps a module there from standing in for unittest.
        "verify": _write("/tmp/hidden_tests.py", bug["tests"]) + "; python3 -I /tmp/hidden_tests.py -v",
        "solution": _write(bug["file"], bug["code"].replace(bug["broken"], bug["fixed"])),
    }
    return {
        "prompt": [{"role": "user", "content": bug["issue"]}],
        "extra_info": {"tools_kwargs": {"task": {"name": "command", "metadata": metadata}}},
    }


def _write(path: str, text: str) -> str:
    return f"printf %s {shlex.quote(text)} >{shlex.quote(path)}"
