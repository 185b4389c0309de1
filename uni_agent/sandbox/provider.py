"""The interface that a sandbox provider implements: start, stop, and processes with byte streams."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from uni_agent import plugins
from uni_agent.sandbox.image_cache import CachedImage
from uni_agent.sandbox.ownership import OWNER, RUN, current_owner
from uni_agent.schema import Amount, Config, Count

BUILTIN = {
    "local": "uni_agent.sandbox.providers.local.provider:LocalProvider",
    "docker": "uni_agent.sandbox.providers.docker.provider:DockerProvider",
    "modal": "uni_agent.sandbox.providers.modal.provider:ModalProvider",
    "vefaas": "uni_agent.sandbox.providers.vefaas.provider:VefaasProvider",
}

# Where a sandbox sees kits: programs that we bring, such as an agent's CLI, each in a folder of its own.
KITS = "/.uni-agent/kits"


class ProviderConfig(Config):
    """The keys under `sandbox.sandbox_kwargs` that all providers share. Declare a provider's own keys in a subclass."""

    memory_gb: Amount | None = None
    """The sandbox's memory, in GB."""
    cpu: Amount | None = None
    """The number of cores that the sandbox may use."""
    pids: Count | None = None
    """The maximum number of processes and threads."""
    disk_gb: Amount | None = None
    """How much the sandbox may write to disk, in GB."""


@dataclass(frozen=True)
class SandboxSpec:
    """All that a provider needs to start one sandbox."""

    provider: str = "local"
    image: str | None = None
    network: bool = False
    lifetime: float = 3600  # seconds after which a provider with its own timer ends the sandbox
    label: str = "unnamed"  # the run's, for `clean`: letters, digits, '.', '_' and '-', at most 63
    options: ProviderConfig = field(default_factory=ProviderConfig)
    kits: Path | None = None  # the host folder that holds kits, if the agent may ask for one
    build: Mapping[str, bytes] | None = None  # a Dockerfile and its context, by path, for use when there is no image


class Stream(Protocol):
    """The standard input and output of one process. A broken link to the sandbox raises a Fault."""

    async def write(self, data: bytes) -> None:
        """Send bytes, waiting for room. They are dropped if the process has ended."""

    async def read(self) -> bytes:
        """The next bytes, or b"" at the end. A cancelled read loses nothing."""

    async def close(self) -> None:
        """Close the process's input and stop reading its output. May be called twice."""


class Provider(ABC):
    """One sandbox. Its methods report each failure as a Fault of the right kind."""

    Config: ClassVar[type[ProviderConfig]] = ProviderConfig
    grading_network: ClassVar[bool] = True  # the default of `sandbox.grading_network`
    carries_tunnel: ClassVar[bool] = True  # if not, CLI agents connect to the endpoint directly by default
    can_build: ClassVar[bool] = False  # it makes an image from `spec.build`
    caches_images: ClassVar[bool] = False  # it has `cached_image`, so a run orders its rows by image
    # No cloud lies between us and a process, so one that `spawn` has started is silent only for a reason inside.
    is_self_hosted: ClassVar[bool] = False
    known_folder: str | None = None  # a folder that exists from the start, so that a task need not create it

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec

    @classmethod  # noqa: B027
    def validate(cls, spec: SandboxSpec) -> None:
        """Raise BadInput for a spec that this provider cannot run. Called for every row, so it must be quick."""

    @classmethod  # noqa: B027
    async def preflight(cls, spec: SandboxSpec) -> None:
        """Raise BadInput, with the fix, if no sandbox can start here. Called once before a run."""

    @classmethod
    async def clean(cls, label: str | None, options: ProviderConfig) -> int:
        """Remove the sandboxes of processes that have died, and return their number.

        With `label`, remove only that run's, on any machine: the caller knows that the run is over.
        """
        return 0

    @classmethod
    async def clean_owner(cls, owner: str, label: str, options: ProviderConfig) -> int:
        """Remove the sandboxes of one dead process, and return their number. The rest of its run is still working.

        `owner` is that process's value in `labels`. By default this cleans up after every dead process.
        """
        return await cls.clean(None, options)

    @classmethod
    async def cached_image(cls, spec: SandboxSpec) -> CachedImage | None:
        """The sandbox's image, if we pull it and may remove it later. A cloud manages its images itself."""
        return None

    @property
    def labels(self) -> dict[str, str]:
        """The run and the process that own this sandbox. Attach them to it, so that `clean` can find it."""
        return {RUN: self.spec.label, OWNER: current_owner()}

    @abstractmethod
    async def start(self) -> None:
        """Create the sandbox."""

    @abstractmethod
    async def spawn(self, script: str) -> Stream:
        """Start `bash -c script` in the image's folder and environment. Its standard error is dropped."""

    @abstractmethod
    async def check(self) -> None:
        """Return if the sandbox is alive and nothing outside it has disturbed it. A failing grade counts only then.

        Raise a Fault if it is gone or the host has harmed it, and Wrecked if it died of one of its own limits.
        """

    def limits_reached(self) -> list[str]:
        """A flag for each of its own limits that the sandbox had run into by the last `check`."""
        return []

    def describe_limits(self) -> str:
        """The started sandbox's limits and what enforces them, for `doctor`."""
        return ""

    @abstractmethod
    async def stop(self) -> None:
        """End every process and free everything. Also called after a start that failed or was cancelled."""

    async def share_kit(self, name: str) -> bool:
        """Make `spec.kits / name` readable at `KITS/name`, or return False to have it uploaded."""
        return False


def load_provider(name: str) -> type[Provider]:
    """Return the provider class that has this name."""
    provider: type[Provider] = plugins.load_class("providers", name, BUILTIN, Provider)
    return provider


def cache_folder() -> Path:
    """Where downloads that outlive a run are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uni-agent"
