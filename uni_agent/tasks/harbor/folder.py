"""Convert one Harbor task folder into a row."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from uni_agent.errors import BadInput
from uni_agent.sandbox.image_map import check_reference
from uni_agent.tasks.harbor import task_toml
from uni_agent.tasks.harbor.archive import Unsupported, check_within, pack, read_tree
from uni_agent.tasks.harbor.dockerfile import read_startup
from uni_agent.tasks.harbor.metadata import (
    FORMAT_VERSION,
    SCRIPTS,
    Artifact,
    CollectHook,
    SeparateVerifier,
    Settings,
    Startup,
)
from uni_agent.tasks.harbor.task_toml import EnvironmentTable, TaskToml

COMPOSE_FILE = "docker-compose.yaml"  # Harbor reads no other name, so docker-compose.yml is the task's data
MAX_TEXT = 1 << 20
_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)


def convert(folder: Path, source: str, multiplier: float = 1) -> tuple[dict[str, Any], list[str]]:
    """Return the row, and the keys of task.toml that we ignore."""
    config = task_toml.read(_text(folder, "task.toml")) if (folder / "task.toml").is_file() else TaskToml()
    if features := config.unsupported() + _unsupported_files(folder, config):
        raise Unsupported(", ".join(features))
    separate = _separate_verifier(folder, config)
    is_bundled = separate and (separate.image or separate.builds_tests)
    needed = ["task.toml", "instruction.md", *([] if is_bundled else ["tests/test.sh"])]
    if lacking := [name for name in needed if not (folder / name).is_file()]:
        nested = " It holds tasks itself: give it as --tasks-dir." if any(folder.glob("*/task.toml")) else ""
        raise BadInput(f"lacks {', '.join(lacking)}.{nested}")
    instruction = _instruction(folder)
    metadata = {
        "instance_id": folder.name,
        "format_version": FORMAT_VERSION,
        "instruction": instruction,
        "settings": _settings(folder, config, separate).model_dump_json(exclude_defaults=True),
        **_environment(folder, config),
        **_tests(folder, separate),
        **({"solution": _scripts(folder, "solution")} if (folder / "solution/solve.sh").is_file() else {}),
    }
    task: dict[str, Any] = {"name": "harbor", "sandbox": _sandbox(config), "metadata": metadata}
    task["eval_timeout"] = float(config.verifier.timeout_sec * multiplier)
    if config.agent.timeout_sec:
        task["agent"] = {"run_timeout": config.agent.timeout_sec * multiplier}
    prompt = [{"role": "user", "content": instruction}]
    row = {"data_source": source, "prompt": prompt, "extra_info": {"tools_kwargs": {"task": task}}}
    return row, list(config.unused_keys())


def _unsupported_files(folder: Path, config: TaskToml) -> list[str]:
    builds_tests = config.separate_environment and not _verifier_image(config)
    places = ["environment", "tests"] if builds_tests else ["environment"]
    found = [f"compose files ({place}/{COMPOSE_FILE})" for place in places if (folder / place / COMPOSE_FILE).exists()]
    if (folder / "trajectory.json").exists():
        found.append("an earlier conversation (trajectory.json)")
    if any(any((folder / name).rglob(".harborignore")) for name in SCRIPTS):
        found.append("ignore files (.harborignore)")
    return found


def _text(folder: Path, name: str) -> str:
    path = folder / name
    check_within(path, folder)
    if path.stat().st_size > MAX_TEXT:
        raise BadInput(f"{name} is larger than {MAX_TEXT >> 20} MiB. Shorten it.")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise BadInput(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text).lstrip("\ufeff").rstrip("\x1a")


def _instruction(folder: Path) -> str:
    """The text of instruction.md without the canary comments at its top, which Harbor removes too."""
    lines = _text(folder, "instruction.md").split("\n")
    start = next((index for index, line in enumerate(lines) if not _CANARY.fullmatch(line.strip())), len(lines))
    start = next((index for index in range(start, len(lines)) if lines[index].strip()), len(lines))
    if start == len(lines):
        raise BadInput("instruction.md is empty, so the agent would have nothing to work from.")
    return "\n".join(lines[start:])


def _sandbox(config: TaskToml) -> dict[str, Any]:
    place = config.environment
    if place.docker_image:
        check_reference(place.docker_image)
    wanted = {"image": place.docker_image, "sandbox_kwargs": _resources(place)}
    sandbox = {
        "network": config.network(config.agent) == "public",
        **{key: each for key, each in wanted.items() if each},
    }
    if config.separate_environment:
        sandbox["grading_network"] = config.network(config.verifier) == "public"
    return sandbox


def _resources(place: EnvironmentTable) -> dict[str, float]:
    megabytes = {"memory_gb": place.memory_mb or place.memory, "disk_gb": place.storage_mb or place.storage}
    resources = {"cpu": place.cpus, **{key: size and size / 1024 for key, size in megabytes.items()}}
    return {key: size for key, size in resources.items() if size}


def _startup(folder: Path, name: str) -> Startup:
    path = f"{name}/Dockerfile"
    start = read_startup(_text(folder, path), path) if (folder / path).is_file() else Startup()
    if "$" in start.user:
        raise Unsupported(f"a USER that the base image names ({start.user} in {path})")
    return start


def _verifier_image(config: TaskToml) -> str | None:
    return config.verifier.environment.docker_image if config.verifier.environment else None


def _separate_verifier(folder: Path, config: TaskToml) -> SeparateVerifier | None:
    """Harbor takes the verifier's own image, else tests/Dockerfile, else the agent's image."""
    if not (place := config.separate_environment):
        return None
    if image := _verifier_image(config):
        check_reference(image)
    has_dockerfile = (folder / "tests/Dockerfile").is_file()
    return SeparateVerifier(
        image=image,
        builds_tests=has_dockerfile and not image,
        workdir=place.workdir,
        env=place.env,
        resources=_resources(place) if config.verifier.environment else {},
        dockerfile=_startup(folder, "tests" if image or has_dockerfile else "environment"),
        artifacts=tuple(Artifact(source=entry.source, exclude=entry.exclude) for entry in config.artifacts),
    )


def _settings(folder: Path, config: TaskToml, separate: SeparateVerifier | None) -> Settings:
    hooks = config.verifier.collect
    return Settings(
        workdir=config.environment.workdir,
        agent_user=config.agent.user,
        verifier_user=config.verifier.user,
        env=config.environment.env,
        verifier_env=config.verifier.env,
        solution_env=config.solution.env,
        healthcheck=config.environment.healthcheck,
        collect=tuple(
            CollectHook(command=hook.command, timeout_sec=hook.timeout_sec, user=hook.user) for hook in hooks
        ),
        separate_verifier=separate,
        dockerfile=_startup(folder, "environment"),
    )


def _environment(folder: Path, config: TaskToml) -> dict[str, str]:
    """With a Dockerfile, environment/ is a build context. Without one it is the content of the working folder."""
    place = folder / "environment"
    builds = (place / "Dockerfile").is_file()
    if not place.is_dir() or (builds and config.environment.docker_image):
        return {}
    check_within(place, folder)
    tree = read_tree(place, place, keep_links=not builds)
    if not builds and (misnamed := next((name for name in tree if _is_misnamed(name)), None)):
        raise BadInput(f"environment/{misnamed} would not be built. Name it Dockerfile.")
    return {"build" if builds else "files": pack(tree)} if tree else {}


def _is_misnamed(name: str) -> bool:
    return name.lower() in ("dockerfile", "dockerfile.txt")


def _tests(folder: Path, separate: SeparateVerifier | None) -> dict[str, str]:
    if separate and separate.image:
        return {}
    return {"tests": _scripts(folder, "tests", keep_links=not (separate and separate.builds_tests))}


def _scripts(folder: Path, name: str, *, keep_links: bool = True) -> str:
    check_within(folder / name, folder)
    tree = read_tree(folder / name, folder, keep_links=keep_links)
    if SCRIPTS[name] not in tree:  # a Dockerfile writes it
        return pack(tree)
    script = (folder / name / SCRIPTS[name]).read_bytes()
    if not script.strip():
        raise BadInput(f"{name}/{SCRIPTS[name]} is empty. Write the script.")
    if re.match(rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff|.?\0|[^\n]*\r", script):
        raise BadInput(
            f"{name}/{SCRIPTS[name]} would not run. Save it as UTF-8 with LF line ends and no byte order mark."
        )
    return pack(tree)
