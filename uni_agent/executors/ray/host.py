"""The actor itself. It is sent by value, and uses only the standard library until it has our code."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

CODE_PREFIX = "uni-agent-code."


def identity(path: str | Path | None) -> tuple[str, int, int] | None:
    """Equal in two processes only if `path` is the very same file for both."""
    try:
        status = os.stat(path or "")
        return Path("/proc/sys/kernel/random/boot_id").read_text(), status.st_dev, status.st_ino
    except OSError:
        return None


class UniAgentHost:
    """Makes its process like the driver's, then holds one object and calls its methods."""

    def __init__(self) -> None:
        self._folder: str | None = None
        self._object: Any = None

    async def adopt_environment(self, driver: dict[str, Any]) -> list[str]:
        """Take on the driver's environment and paths, and return the packages whose code has to be sent."""
        os.environ.update(driver["environment"])
        folder, same = driver["folder"]
        if same and identity(folder) == same:
            os.chdir(folder)
        sys.path += [path for path in driver["path"] if path not in sys.path and os.path.isdir(path)]
        wanted = []
        for name, same in driver["packages"].items():
            spec = importlib.util.find_spec(name)
            if not spec or (name == "uni_agent" and identity(spec.origin) != same):  # never another version of ours
                wanted.append(name)
        return wanted

    async def load(self, code: dict[str, bytes], modules: list[str], target: str) -> str | None:
        """Import `modules` and make the object `module:Class`, or return what is missing."""
        if code:
            self._folder = tempfile.mkdtemp(prefix=CODE_PREFIX)
            for name, data in code.items():
                Path(self._folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(self._folder, name).write_bytes(data)
            sys.path.insert(0, self._folder)
        module, _, name = target.partition(":")
        try:
            for each in (module, *modules):
                importlib.import_module(each)
        except ModuleNotFoundError as error:
            from uni_agent.executors.ray.needs import missing_packages

            return missing_packages(error)
        except ImportError as error:
            return f"cannot import {each}: {error}. Install the same versions of its packages as the driver has."
        self._object = getattr(sys.modules[module], name)()
        return None

    async def call(self, method: str, *args: Any) -> Any:
        return await getattr(self._object, method)(*args)

    async def clean_up(self) -> None:
        if self._folder:
            with contextlib.suppress(OSError):
                shutil.rmtree(self._folder)
