"""What a score depends on: written with the result, and compared before a run is resumed."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import orjson

from uni_agent.batch.plan import Plan
from uni_agent.config import RolloutConfig
from uni_agent.errors import BadInput
from uni_agent.results.journal import Run
from uni_agent.version import __version__

SECRET = re.compile(
    r"(^|[_-])(api[_-]?key|key|token|secrets?|passw(or)?d|credentials|auth(orization)?|headers)$", re.IGNORECASE
)
URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")  # as in the address of a private package index
HIDDEN = "[hidden]"
FREE_TO_CHANGE = ("base_url", "api_key", "headers", "max_retries", "request_timeout")  # of agent.model
LIBRARIES = ("aiohttp", "pyarrow", "pydantic", "ray", "tokenizers", "modal", "verl", "transformers", "vllm", "sglang")


def build_manifest(plan: Plan, model: str | None) -> dict[str, Any]:
    entries, path = plan.resolver.config.entries, plan.options.data_path
    return {
        "config": {name: _public(entries[name]) for name in plan.first},
        "resolved": {name: _resolved(config) for name, config in plan.first.items()},
        **({"set_over_rows": sorted(keys)} if (keys := plan.resolver.set_over_rows) else {}),
        "model": model,
        "data_file": path and os.path.abspath(os.path.expanduser(path)),
        "data_sha256": plan.data_sha256,
        "versions": {"uni-agent": __version__, "python": platform.python_version(), **_library_versions()},
    }


def _resolved(config: RolloutConfig) -> Any:
    """The settings of a task's first row, with their defaults."""
    sandbox = config.sandbox
    agent = config.agent.model_dump(mode="json", serialize_as_any=True, exclude_none=True)
    return _public(
        {
            "agent": {**agent, "run_timeout": config.run_timeout},
            "sandbox": {
                "provider": sandbox.provider,
                "network": sandbox.network,
                "grading_network": config.grading_sandbox.network,
                "sandbox_kwargs": sandbox.options.model_dump(mode="json", exclude_none=True),
            },
            "eval_timeout": config.options.eval_timeout,
            "grading": config.options.grading,
        }
    )


def _public(value: Any, parent: str = "") -> Any:
    if isinstance(value, dict):
        kept = {key: each for key, each in value.items() if not (parent == "model" and key in FREE_TO_CHANGE)}
        hidden = {key: HIDDEN if SECRET.search(key) else _public(each, key) for key, each in kept.items()}
        return {key: each for key, each in hidden.items() if each != {}}
    if isinstance(value, list):
        return [_public(each) for each in value]
    if isinstance(value, str) and SECRET.search(name := value.partition("=")[0]) and "=" in value and " " not in name:
        return f"{name}={HIDDEN}"  # as in `run_args: [-e, HF_TOKEN=...]`
    if isinstance(value, str):
        return URL_LOGIN.sub(HIDDEN, value)
    return str(value) if isinstance(value, int) and abs(value) >= 2**63 else value


def _library_versions() -> dict[str, str]:
    found: dict[str, str] = {}
    for name in sorted(LIBRARIES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            # Not `metadata.version`, which parses the whole README too and would add 30 ms to each launch.
            head = metadata.distribution(name).read_text("METADATA") or ""
            found[name] = match[1] if (match := re.search(r"^Version: (.*)", head, re.MULTILINE)) else "unknown"
    return found


def check_resumable(run: Run, manifest: dict[str, Any], plan: Plan, n: int) -> None:
    """Refuse to mix two experiments in one score."""
    before, now = run.about["manifest"], orjson.loads(orjson.dumps(manifest))
    changes = []
    if before["data_sha256"] != now["data_sha256"]:
        was = run.about["data_path"] or "a list of rows"
        changes.append(f"the data has changed (it was {was}, sha256 {before['data_sha256'][:12]})")
    elif dropped := {row.uid for row in run.rows} - {row.uid for row in plan.rows}:
        changes.append(f"--limit or --instance-ids leaves out {len(dropped)} of its rows, such as '{min(dropped)}'")
    elif len(run.rows) == len(plan.rows):
        changes += _differences("what --set overrides in rows", before.get("set_over_rows"), now.get("set_over_rows"))
    changes += _differences("the regraded run", before.get("regraded_from"), now.get("regraded_from"))
    changes += _differences("the predictions' hash", before.get("predictions_sha256"), now.get("predictions_sha256"))
    changes += _differences("the model", before["model"], now["model"])
    changes += _differences("gateway", _gateway(before), _gateway(now))
    for name in before["config"].keys() & now["config"].keys():
        changes += _differences(name, before["config"][name], now["config"][name])
    if n < run.n:
        changes.append(f"--n was {run.n}, and may only grow")
    if changes:
        listed = "".join(f"\n  {change}" for change in changes[:20])
        raise BadInput(f"run '{run.run_id}' cannot be resumed:{listed}\nUndo that, or choose a new --run-id.")


def _gateway(manifest: dict[str, Any]) -> dict[str, Any]:
    """The first release stored qwen3_coder where no parser was asked for, so that name equals none."""
    settings = manifest.get("gateway") or {}
    return {name: value for name, value in settings.items() if (name, value) != ("tool_parser", "qwen3_coder")}


def _differences(key: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict | None) and isinstance(now, dict | None):
        before, now = before or {}, now or {}
        for name in {**before, **now}:
            yield from _differences(f"{key}.{name}", before.get(name), now.get(name))
    elif before != now:
        yield f"{key} was {_shown(before)}, and is now {_shown(now)}"


def _shown(value: Any) -> str:
    return "not set" if value is None else f"{value!r:.120}"
