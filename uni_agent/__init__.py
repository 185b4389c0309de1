"""Run coding agents on benchmarks in sandboxes."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from uni_agent.errors import BadInput
from uni_agent.version import __version__

if TYPE_CHECKING:
    from uni_agent.service.rollout import Rollout
    from uni_agent.service.service import Service

__all__ = ["BadInput", "Rollout", "Service", "__version__", "run"]

logging.getLogger(__name__).addHandler(logging.NullHandler())  # the program decides what is shown


def __getattr__(name: str) -> Any:
    """`Service` and `Rollout` load on first use, so that importing this package stays quick."""
    if name not in ("Rollout", "Service"):
        raise AttributeError(f"module 'uni_agent' has no attribute '{name}'")
    from uni_agent.service import service

    return getattr(service, name)


def run(
    data_path: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    task_config: str | os.PathLike[str] | list[Any] | dict[str, Any],
    **options: Any,
) -> dict[str, Any]:
    """Do what `uni-agent run` does, and return its result JSON as a dict.

    The rows may be a path or a list of rows, and the task config a path or the YAML's value. Each flag is a keyword,
    such as `base_url`, `n` or `set=["sandbox.provider=local"]`, and the same environment variables apply. `on_event`
    is as for `Service`. Bad input raises BadInput before anything runs.
    """
    from uni_agent.batch.blocking import run_blocking

    return run_blocking(data_path, task_config, options)
