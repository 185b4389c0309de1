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
from uni_agent.tasks.harbor.metadata import FORMAT_VERSION, SCRIPTS, Settings, Startup
from uni_agent.tasks.harbor.task_toml import TaskToml

NEEDED = ("task.toml", "instruction.md", "tests/test.sh")
COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
MAX_TEXT = 1 << 20
_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)


def convert(folder: Path, source: str, multiplier: float = 1) -> tuple[dict[str, Any], list[str]]:
    """Return the row, and the keys of task.toml that we ignore."""
    config = task_toml.read(_text(folder, "task.toml")) if (folder / "task.toml").is_file() else TaskToml()
    if features := config.unsupported() + _unsupported_files(folder):
        raise Unsupported(", ".join(features))
    if lacking := [name for name in NEEDED if not (folder / name).is_file()]:
        nested = " It holds tasks itself: give it as --tasks-dir." if any(folder.glob("*/task.toml")) else ""
        raise BadInput(f"lacks {', '.join(lacking)}.{nested}")
    instruction = _instruction(folder)
    metadata = {
        "instance_id": folder.name,
        "format_version": FORMAT_VERSION,
        "instruction": instruction,
        "settings": _settings(folder, config).model_dump_json(exclude_defaults=True),
        **_environment(folder, config),
        **{name: _scripts(folder, name) for name in SCRIPTS if (folder / name / SCRIPTS[name]).is_file()},
    }
    task: dict[str, Any] = {"name": "harbor", "sandbox": _sandbox(config), "metadata": metadata}
    task["eval_timeout"] = float(config.verifier.timeout_sec * multiplier)
    if config.agent.timeout_sec:
        task["agent"] = {"run_timeout": config.agent.timeout_sec * multiplier}
    prompt = [{"role": "user", "content": instruction}]
    row = {"data_source": source, "prompt": prompt, "extra_info": {"tools_kwargs": {"task": task}}}
    return row, list(config.unused_keys())


def _unsupported_files(folder: Path) -> list[str]:
    found = [
        f"compose files (environment/{name})" for name in COMPOSE_FILES if (folder / "environment" / name).exists()
    ]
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
    resources = {"cpu": place.cpus, "memory_gb": (place.memory_mb or place.memory or 0) / 1024}
    wanted = {"image": place.docker_image, "sandbox_kwargs": {key: size for key, size in resources.items() if size}}
    return {"network": config.network(config.agent) == "public", **{key: each for key, each in wanted.items() if each}}


def _settings(folder: Path, config: TaskToml) -> Settings:
    has_dockerfile = (folder / "environment/Dockerfile").is_file()
    start = read_startup(_text(folder, "environment/Dockerfile")) if has_dockerfile else Startup()
    if "$" in start.user:
        raise Unsupported(f"a USER that the base image names ({start.user} in environment/Dockerfile)")
    return Settings(
        workdir=config.environment.workdir,
        agent_user=config.agent.user,
        verifier_user=config.verifier.user,
        env=config.environment.env,
        verifier_env=config.verifier.env,
        solution_env=config.solution.env,
        healthcheck=config.environment.healthcheck,
        dockerfile=start,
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


def _scripts(folder: Path, name: str) -> str:
    check_within(folder / name, folder)
    tree = read_tree(folder / name, folder)
    script = (folder / name / SCRIPTS[name]).read_bytes()
    if not script.strip():
        raise BadInput(f"{name}/{SCRIPTS[name]} is empty. Write the script.")
    if re.match(rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff|.?\0|[^\n]*\r", script):
        raise BadInput(
            f"{name}/{SCRIPTS[name]} would not run. Save it as UTF-8 with LF line ends and no byte order mark."
        )
    return pack(tree)
