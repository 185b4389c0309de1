"""The product as a user installs it: a wheel of this checkout in a fresh environment, with no lock file.

    subprocess.run([wheel_env() / "uni-agent", "demo"], cwd=tmp_path)

The first call downloads packages, so make it before entering a network namespace.
"""

import atexit
import functools
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.support.parts import BIN, ROOT, fetch

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_UV_RESOLUTION = {"highest": "highest", "lowest": "lowest-direct", "lowest-direct": "lowest-direct"}

# Runs when the environment's Python starts. PYTHONPATH and the working directory often hold the checkout.
_PREFER_THE_WHEEL = """
import importlib.machinery, os, sys

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "uni_agent":
            return importlib.machinery.PathFinder.find_spec(name, [os.path.dirname(__file__)])

sys.meta_path.insert(0, Finder)
"""


def wheel_env(resolution="highest"):
    """The bin folder of an environment with the wheel and the "highest" or "lowest" dependencies that it allows.

    Each pytest process builds it once and removes it at exit, so it never holds an earlier state of the checkout.
    """
    return _environment(_UV_RESOLUTION[resolution])


@functools.cache
def _wheel():
    folder = Path(tempfile.mkdtemp(prefix="uni-agent-wheel-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    fetch(BIN / "uv", "build", "-q", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@functools.cache
def _environment(resolution):
    folder = _wheel().with_name(resolution)
    fetch(BIN / "uv", "venv", "-q", "--clear", "--python", sys.executable, folder, cwd=folder.parent)
    # uv lowers only what is named on its command line, so the wheel's dependencies are named too.
    wanted = ["--resolution", resolution, _wheel(), *PROJECT["dependencies"]]
    fetch(BIN / "uv", "pip", "install", "-q", "--python", folder / "bin/python", *wanted, cwd=folder)
    packages = next(folder.glob("lib/python*/site-packages"))
    (packages / "prefer_the_wheel.py").write_text(_PREFER_THE_WHEEL)
    (packages / "prefer_the_wheel.pth").write_text("import prefer_the_wheel\n")
    return folder / "bin"
