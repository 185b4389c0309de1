"""The error message for a machine that runs this code without one of its dependencies."""

from __future__ import annotations

import importlib.util
import sys

# By the name that is imported. Others, such as the tokenizer's, are named when they are first needed.
PACKAGES = {
    "aiohttp": "aiohttp",
    "filelock": "filelock",
    "orjson": "orjson",
    "pyarrow": "pyarrow",
    "pydantic": "pydantic",
    "rich": "rich",
    "tenacity": "tenacity",
    "uvloop": "uvloop",
    "yaml": "pyyaml",
}


def missing_packages(error: ModuleNotFoundError) -> str:
    """Names all that are missing, so that one install is enough."""
    first = (error.name or str(error)).partition(".")[0]
    absent = {first, *(module for module in PACKAGES if not importlib.util.find_spec(module))}
    names = sorted(PACKAGES.get(module, module) for module in absent)
    return (
        f"{sys.executable} lacks {', '.join(names)}. Run `pip install {' '.join(names)}` with it (for Ray, on every "
        "node), or for a Ray job list them under `pip:` in runtime_env.yaml."
    )
