"""Runs one of our objects in a Ray actor, on a node that need not have this package installed."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
import site
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from uni_agent import plugins
from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.executors.ray import host

# These travel in a call. In a runtime_env, Ray would show them in process lists and keep them in its logs.
FORWARDED = re.compile(r"(UNI_AGENT_|MODAL_|VEFAAS_|VOLC|SANDBOX_).*|DOCKER_HOST|CONTAINER_HOST|XDG_CACHE_HOME")
PLACEHOLDER = re.compile(r"<.*>")
MAX_CODE = 32 << 20  # of one package; a larger one has to be installed


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: float


async def live_nodes() -> list[Node]:
    found = await asyncio.to_thread(ray.nodes) if ray.is_initialized() else []  # else Ray would start itself anew
    alive = (node for node in found if node["Alive"])
    return [Node(node["NodeID"], node["NodeManagerAddress"], node["Resources"].get("CPU", 0)) for node in alive]


class Remote:
    """The actor reserves no CPU and dies with this process. Its death is a Fault(WORKER_DIED) from any call."""

    def __init__(self, node: Node) -> None:
        self.node = node
        here = NodeAffinitySchedulingStrategy(node.id, soft=False)
        self._actor = _actor_class().options(scheduling_strategy=here).remote()

    async def load(self, target: str) -> None:
        """Make the object, `module:Class`, with no arguments. A missing dependency is BadInput."""
        modules = sorted(name for name in plugins.imported if not name.startswith("uni_agent."))
        packages = {"uni_agent", *(name.partition(".")[0] for name in modules)}
        wanted = await self._ask("adopt_environment", _environment(packages))
        code = {name: data for package in wanted for name, data in _code(package).items()}
        if problem := await self._ask("load", code, modules, target):
            raise BadInput(f"on Ray node {self.node.address}: {problem}")

    async def call(self, method: str, *args: Any) -> Any:
        """Await an async method of the object. Its Fault or BadInput is raised here."""
        return await self._ask("call", method, *args)

    async def close(self) -> None:
        try:
            with contextlib.suppress(Fault, TimeoutError):
                async with asyncio.timeout(2):
                    await self._ask("clean_up")
        finally:
            self.kill()

    def kill(self) -> None:
        if ray.is_initialized():
            ray.kill(self._actor)

    async def _ask(self, method: str, *args: Any) -> Any:
        where = f"Ray node {self.node.address}"
        if not ray.is_initialized():
            raise Fault(Kind.WORKER_DIED, "Ray was shut down")
        try:
            return await getattr(self._actor, method).remote(*args)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, BadInput):
                raise BadInput(f"on {where}: {error.cause}") from None
            if isinstance(error.cause, Fault):
                raise error.cause from None
            raise Fault(Kind.UNKNOWN, f"on {where}: {type(error.cause).__name__}: {_reason(error.cause)}") from None
        except ray.exceptions.RayError as error:
            raise Fault(Kind.WORKER_DIED, f"a worker on {where} was lost: {_reason(error)}") from None


@functools.cache
def _actor_class() -> Any:
    ray.cloudpickle.register_pickle_by_value(host)
    return ray.remote(num_cpus=0, max_restarts=0, max_concurrency=10_000, enable_task_events=False)(host.UniAgentHost)


def _reason(error: BaseException) -> str:
    """Ray puts the reason last, after ids or a traceback."""
    return str(error).strip().rpartition("\n")[2].strip()[:400]


def _environment(packages: set[str]) -> dict[str, Any]:
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    paths = [os.path.abspath(path) for path in sys.path]
    return {
        "environment": {
            name: value
            for name, value in os.environ.items()
            if FORWARDED.fullmatch(name) and not PLACEHOLDER.fullmatch(value)
        },
        "folder": (os.getcwd(), host.identity(".")),
        "path": [path for path in paths if not any(map(Path(path).is_relative_to, installed))],
        "packages": {name: host.identity(getattr(sys.modules[name], "__file__", None)) for name in packages},
    }


@functools.cache
def _code(package: str) -> dict[str, bytes]:
    """A package's files. They are read once, so that a replacement runs the same code as the rest."""
    module = sys.modules[package]
    files: dict[str, Path] = {}
    if folders := list(map(Path, getattr(module, "__path__", ()))):
        for folder in folders:
            found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
            files |= {str(path.relative_to(folder.parent)): path for path in found}
    elif file := getattr(module, "__file__", None):
        files[Path(file).name] = Path(file)
    if sum(path.stat().st_size for path in files.values()) > MAX_CODE:
        return {}
    return {name: path.read_bytes() for name, path in files.items()}
