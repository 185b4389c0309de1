"""task.toml, with Harbor's defaults and older keys."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from uni_agent.errors import BadInput
from uni_agent.schema import Amount, Config, Count, EnvVars, Seconds, parse
from uni_agent.tasks.harbor.metadata import Artifact, CollectHook, Healthcheck, User, Workdir

Network = Literal["public", "no-network", "allowlist"]


def _megabytes(size: Any) -> int:
    found = re.fullmatch(r"(\d{1,12}(?:\.\d*)?|\.\d+)\s*([GMK])", str(size).strip().upper())
    if not found:
        raise ValueError('must be a size such as "2G" or "512M".')
    return int(float(found[1]) * {"G": 1024, "M": 1, "K": 1 / 1024}[found[2]])


class Table(Config):
    """Harbor passes over keys that it does not know, so they are kept to be listed."""

    model_config = ConfigDict(extra="allow")


class Phase(Table):
    user: User = ""
    network_mode: Network | None = None
    allowed_hosts: list[str] | None = None


class AgentTable(Phase):
    timeout_sec: Seconds | None = None


class SolutionTable(Table):
    env: EnvVars = {}


class EnvironmentTable(Table):
    docker_image: str | None = None
    os: Annotated[Literal["linux", "windows"], BeforeValidator(lambda name: str(name).lower())] = "linux"
    cpus: Amount | None = None
    memory_mb: Count | None = None
    memory: Annotated[Count, BeforeValidator(_megabytes)] | None = None
    storage_mb: Count | None = None
    storage: Annotated[Count, BeforeValidator(_megabytes)] | None = None
    workdir: Workdir | None = None
    env: EnvVars = {}
    network_mode: Network | None = None
    allowed_hosts: list[str] | None = None
    allow_internet: bool = True
    healthcheck: Healthcheck | None = None
    gpus: int = Field(0, ge=0)
    gpu_types: list[str] = []
    tpu: dict[str, Any] | None = None
    mcp_servers: list[Any] = []
    skills_dir: str | None = None

    @model_validator(mode="after")
    def _one_size(self) -> EnvironmentTable:
        for key, old, new in (("memory", self.memory, self.memory_mb), ("storage", self.storage, self.storage_mb)):
            if old and new and old != new:
                raise ValueError(f"{key} and {key}_mb differ. Remove one of the two.")
        return self


class ArtifactTable(Artifact, Table):
    service: str | None = None
    destination: str | None = None  # only where Harbor saves it on the host


class CollectTable(CollectHook, Table):
    service: str = "main"


class VerifierTable(Phase):
    timeout_sec: Seconds = 600
    env: EnvVars = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: list[CollectTable] = []

    @model_validator(mode="after")
    def _one_mode(self) -> VerifierTable:
        if self.environment_mode == "shared" and self.environment:
            raise ValueError("environment_mode is 'shared', but there is a [verifier.environment]. Remove one.")
        return self


def _artifact_table(entry: Any) -> Any:
    return {"source": entry} if isinstance(entry, str) else entry


class TaskToml(Table):
    schema_version: Any = None
    version: Any = None
    source: Any = None
    task: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    solution: SolutionTable = SolutionTable()
    environment: EnvironmentTable = EnvironmentTable()
    steps: list[Any] = []
    artifacts: list[Annotated[ArtifactTable, BeforeValidator(_artifact_table)]] = []

    @property
    def separate_environment(self) -> EnvironmentTable | None:
        """The verifier's own environment. None means that the tests share the agent's sandbox."""
        return self.verifier.environment or (self.environment if self.verifier.environment_mode == "separate" else None)

    def network(self, phase: Phase) -> Network:
        place = (phase is self.verifier and self.separate_environment) or self.environment
        return phase.network_mode or place.network_mode or ("public" if place.allow_internet else "no-network")

    def unsupported(self) -> list[str]:
        own, verifier = self.environment, self.verifier
        places = own, self.separate_environment or own
        networks = {self.network(self.agent), self.network(verifier)}
        hosts = any(table.allowed_hosts for table in (*places, self.agent, verifier))
        differs = networks == {"public", "no-network"} and not self.separate_environment
        services = {entry.service for entry in self.artifacts} | {hook.service for hook in verifier.collect}
        features = {
            "multi-step tasks ([[steps]])": self.steps,
            "GPUs (environment.gpus)": any(place.gpus for place in places),
            "TPUs (environment.tpu)": any(place.tpu is not None for place in places),
            "Windows (environment.os)": any(place.os == "windows" for place in places),
            "MCP servers (environment.mcp_servers)": own.mcp_servers,
            "skills (environment.skills_dir)": own.skills_dir,
            "a network allowlist (network_mode, allowed_hosts)": "allowlist" in networks or hosts,
            "a network that differs between agent and verifier (network_mode)": differs,
            "other services than main (artifacts, verifier.collect)": services - {None, "main"},
        }
        return [name for name, used in features.items() if used]

    def unused_keys(self) -> Iterator[str]:
        for name, table in [("", self), *self, ("verifier.environment", self.verifier.environment)]:
            if isinstance(table, Table):
                keys = (key for key, value in (table.model_extra or {}).items() if value not in ([], {}))
                yield from (f"{name}.{key}".lstrip(".") for key in keys)
        if self.artifacts and not self.separate_environment:
            yield "artifacts"


def read(text: str) -> TaskToml:
    try:
        return parse(TaskToml, tomllib.loads(text))
    except RecursionError:
        raise BadInput("task.toml is nested too deep. Flatten it.") from None
    except ValueError as error:
        raise BadInput(f"task.toml is not valid TOML: {error}.") from None
    except BadInput as problem:
        raise BadInput(f"task.toml: {problem}") from None
