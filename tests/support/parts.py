"""The real parts that tests stand on, each fetched once into a cache. A missing one fails in CI and skips elsewhere."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
CACHE = Path(os.environ.get("UNI_AGENT_TEST_CACHE", "/var/tmp/uni-agent-tests"))
BIN = Path(sys.executable).parent
UNI_AGENT = [sys.executable, "-m", "uni_agent"]
# Put this before a command that starts Ray or an agent CLI on the host: both call outside addresses by default.
LOOPBACK_ONLY = [str(ROOT / "scripts/loopback-only")]


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must have every real part: {reason}")
    pytest.skip(reason)


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def shared(relative):
    path = SHARED / relative
    return path if path.exists() else missing(f"../shared/{relative} is absent")


@contextlib.contextmanager
def locked(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name, build):
    """The folder CACHE/name, filled by `build(folder)` the first time, also when test processes race for it."""
    folder = CACHE / name
    with locked(name):
        if not (folder / ".done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / ".done").touch()
    return folder


def fetch(*command, **kwargs):
    """Run a command that downloads or builds a part."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **kwargs)
    if done.returncode:
        missing(f"{' '.join(map(str, command))} failed:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")


def reference_env(*requirements, python=None, no_deps=False):
    """The Python of an environment of its own that holds `requirements`. `python` is a version such as "3.12"."""

    def build(folder):
        if python:
            fetch(program("micromamba"), "create", "-qy", "-c", "conda-forge", "-p", folder / "env", f"python={python}")
        else:
            fetch(BIN / "uv", "venv", "-q", "--python", sys.executable, folder / "env")
        flags = ["--no-deps"] if no_deps else []
        install = [BIN / "uv", "pip", "install", "-q", "--python", folder / "env/bin/python", *flags, *requirements]
        links = os.environ.get("PIP_FIND_LINKS")  # uv reads none of pip's settings, and a CPU build of torch lies there
        fetch(*install, env=({"UV_FIND_LINKS": links} if links else {}) | os.environ)

    digest = hashlib.sha256(repr((requirements, python, no_deps)).encode()).hexdigest()[:10]
    return cached(f"env-{requirements[0].split('=')[0]}-{digest}", build) / "env/bin/python"


def swe_images():
    """A folder with `images/` (for UNI_AGENT_IMAGES) and `instances.jsonl`: 16 real SWE-bench Verified instances."""
    builder = shared("swe-bench/build_images.py")
    for name in ("micromamba", "bwrap", "git"):
        program(name)
    digest = hashlib.sha256(builder.read_bytes() + builder.with_name("environments.json").read_bytes()).hexdigest()
    return cached(f"swe-{digest[:10]}", lambda folder: fetch(sys.executable, builder, folder))


def task_set_images(family):
    """A folder with `images/` and `<family>.jsonl`: real instances of one training set."""
    builder = shared("task-sets/build_images.py")
    for name in ("micromamba", "bwrap", "git", "apt-get"):
        program(name)
    digest = hashlib.sha256(builder.read_bytes() + builder.with_name("environments.json").read_bytes()).hexdigest()
    return cached(f"{family}-{digest[:10]}", lambda folder: fetch(sys.executable, builder, folder, "--only", family))


def harbor_python():
    """A Python that has Harbor, whose models are the reference for task folders and ATIF."""
    return reference_env("harbor==0.26.0", python="3.12")
