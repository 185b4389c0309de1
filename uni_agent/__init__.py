"""Run coding agents on benchmarks in sandboxes."""

from __future__ import annotations

import os
from typing import Any

from uni_agent.errors import BadInput
from uni_agent.version import __version__

__all__ = ["BadInput", "__version__", "run"]


def run(data_path: str | os.PathLike[str], task_config: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Do what `uni-agent run` does, and return its result JSON as a dict.

    Each flag is a keyword, such as `base_url`, `n` or `set=["sandbox.provider=local"]`, and the same environment
    variables apply. Bad input raises BadInput before anything runs.
    """
    from uni_agent.batch.api import run_blocking

    return run_blocking({"data_path": data_path, "task_config": task_config, **options})
