"""`sandbox_kwargs` of the modal provider, and the arguments of `Sandbox.create` that they become."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from uni_agent.errors import BadInput, choices
from uni_agent.sandbox.provider import ProviderConfig, SandboxSpec
from uni_agent.sandbox.providers.modal.sdk import sdk
from uni_agent.schema import Amount, Count, EnvVars, Text

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,50}$")]
# Without a request a sandbox runs on what its host has to spare, and is the first to be evicted when that runs out.
CPU, MEMORY = 2, 4096
OURS = {"app": "Set app_name.", "image": "Set sandbox.image.", "client": "Set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET."}


@functools.cache
def _parameters() -> list[str]:
    found = inspect.signature(sdk().Sandbox.create).parameters.values()
    return [each.name for each in found if each.kind is each.KEYWORD_ONLY and each.name not in OURS]


class ModalConfig(ProviderConfig):
    """Any other parameter of `Sandbox.create` is passed on as it is."""

    model_config = ConfigDict(extra="allow")

    app_name: Name = "uni-agent"
    """The Modal app that holds the sandboxes. It is created if it does not exist."""
    creates_per_second: Amount = 4
    """How many sandboxes each process creates in a second. With `--workers`, divide your quota by their number."""
    registry_secret: Name | None = None
    """The name of a Modal secret for a private registry."""
    # Parameters that we add to, or that take an object for which YAML gives the name.
    name: Name | None = None
    """The prefix of each sandbox's name."""
    timeout: Count | None = None
    """Modal's own time limit in seconds, which may not be less than the sandbox's lifetime."""
    cpu: Amount | tuple[Amount, Amount] | None = None  # type: ignore[assignment]
    """The cores to request (2 if unset), or `[request, limit]`."""
    memory: Count | tuple[Count, Count] | None = None
    """The MiB to request, or `[request, limit]`, in place of `memory_gb`. With neither, the request is 4 GB."""
    tags: dict[str, Text] = Field(default_factory=dict)
    """Further tags for each sandbox."""
    env: EnvVars | None = None
    """Environment variables for each sandbox."""
    secrets: tuple[str, ...] = ()
    """The names of Modal secrets."""
    volumes: dict[str, str] = Field(default_factory=dict)
    """The name of a Modal volume for each mount path."""
    proxy: str | None = None
    """The name of a Modal proxy."""

    @model_validator(mode="after")
    def _known_to_the_sdk(self) -> Self:
        for key in self.model_extra or {}:
            if key in OURS:
                raise ValueError(f"'{key}' cannot be given here. {OURS[key]}")
            if key not in _parameters():
                known = {name for name in (*type(self).model_fields, *_parameters()) if not name.startswith("_")}
                raise ValueError(f"unknown key '{key}'. {choices(key, known)}")
        return self


def modal_options(options: ProviderConfig) -> ModalConfig:
    return options if isinstance(options, ModalConfig) else ModalConfig(**options.model_dump())


def check_timeout(spec: SandboxSpec) -> None:
    timeout = modal_options(spec.options).timeout
    if timeout and timeout < spec.lifetime:
        raise BadInput(
            f"sandbox_kwargs.timeout would end the sandbox before the {spec.lifetime:.0f} s that agent and grading "
            "may take. Remove it, and set sandbox.runtime_timeout."
        )


def create_arguments(spec: SandboxSpec, serial: str) -> dict[str, Any]:
    modal, options = sdk(), modal_options(spec.options)
    extra = options.model_extra or {}
    # Modal refuses these beside block_network, and whoever gives one has chosen a network.
    own_network = any(key.endswith(("_allowlist", "_ports", "_policy")) and value for key, value in extra.items())
    arguments = {
        "name": options.name and f"{options.name}-{serial}",
        "timeout": options.timeout or math.ceil(spec.lifetime),
        "cpu": options.cpu or CPU,
        "memory": math.ceil(options.memory_gb * 1024) if options.memory_gb else options.memory or MEMORY,
        "block_network": not (spec.network or own_network),
        "tags": dict(options.tags),
        "env": options.env,
        "secrets": [modal.Secret.from_name(name) for name in options.secrets],
        "volumes": {path: modal.Volume.from_name(name) for path, name in options.volumes.items()},
        "proxy": options.proxy and modal.Proxy.from_name(options.proxy),
    }
    return {key: value for key, value in {**arguments, **extra}.items() if value is not None}
