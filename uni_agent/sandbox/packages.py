"""Kits made of pinned packages from npm, PyPI and conda-forge."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hashlib
import os
import platform as host
import shutil
import signal
import sys
import tarfile
from collections.abc import Mapping
from pathlib import Path

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.kits import Kit, Platform

PYTHON = "3.12.15"  # conda-forge's build, which needs only glibc 2.17
GLIBC = {"x86_64": 17, "aarch64": 28}  # wheels may need glibc 2.N
# The conda project's installer as a library. It takes 85 MB, so it is fetched when needed and is no dependency.
RATTLER = "py-rattler==0.30.0"
RATTLER_SCRIPT = """
import asyncio, os, pathlib, sys
from rattler import GenericVirtualPackage as Package, PackageName, Subdir, Version, install, solve
from rattler.package import BuildString
async def main(spec, subdir, prefix, cache):
    system = [("__unix", "0"), ("__linux", "4"), ("__glibc", "2.17")]
    system = [Package(PackageName(name), Version(version), BuildString("0")) for name, version in system]
    channels = [os.environ["CHANNEL"]]
    records = await solve(channels, [spec], platforms=[subdir, "noarch"], virtual_packages=system)
    await install(records, prefix, cache_dir=pathlib.Path(cache), platform=Subdir(subdir), show_progress=False)
asyncio.run(main(*sys.argv[1:]))
os._exit(0)
"""
UNUSED = "conda-meta include man share/doc share/info share/man lib/tcl8.6 lib/tk8.6"
TIMEOUT = 3600


async def run(what: str, *command: str | Path, cwd: Path, env: Mapping[str, str] | None = None) -> None:
    """Run a program of the host's. `what` completes "cannot ..."."""
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(TIMEOUT):
            said, _ = await process.communicate()
    except TimeoutError:
        said = b"it took too long"
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        raise Fault(Kind.KIT_MISSING, f"cannot {what}: {' '.join(said[-800:].decode(errors='replace').split())}")


def npm_kit(name: str, package: str, integrity: str, inside: str = "package") -> Kit:
    """The folder `inside` of an npm package's archive. `integrity` is what `npm view PACKAGE dist.integrity` says."""

    async def build(folder: Path) -> None:
        if not (npm := shutil.which("npm")):
            fix = "Install Node.js, or set agent.executable to a copy of the program for Linux."
            raise Fault(Kind.KIT_MISSING, f"cannot fetch {package}: `npm` is not on PATH. {fix}")
        scratch = folder.parent
        await run(f"fetch {package}", npm, "pack", "--loglevel=error", "--cache", scratch / "npm", package, cwd=scratch)
        [archive] = scratch.glob("*.tgz")
        if await asyncio.to_thread(_integrity, archive) != integrity:
            raise Fault(Kind.KIT_MISSING, f"{package} has the wrong checksum. Check the registry that npm uses.")
        await asyncio.to_thread(_unpack, archive, scratch / "unpacked")
        (scratch / "unpacked" / inside).rename(folder)

    return Kit(name, build)


def _integrity(archive: Path) -> str:
    with open(archive, "rb") as file:
        return "sha512-" + base64.b64encode(hashlib.file_digest(file, "sha512").digest()).decode()


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)


async def pip_install(what: str, target: Path, *arguments: str | Path, platform: Platform | None = None) -> None:
    """Install wheels into a folder: for this Python, or with `platform` for the one that `python_kit` brings."""
    command = [sys.executable, "-m", "pip", "install", "--no-compile", "--no-input", "--disable-pip-version-check"]
    command += ["--quiet", "--no-deps", "--only-binary=:all:", "--target", str(target)]
    if platform:
        tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC[platform.machine] + 1))]
        command += [f"--python-version={PYTHON}", *(f"--platform={tag}_{platform.machine}" for tag in tags)]
    await run(f"fetch {what}", *command, *arguments, cwd=target.parent)


def runs_here(platform: Platform) -> bool:
    return sys.platform == "linux" and host.machine() == platform.machine and host.libc_ver()[0] == "glibc"


def python_kit(platform: Platform) -> Kit:
    """A Python that runs from any folder, as `bin/python3`. Its installer checks each package against the index."""

    async def build(folder: Path) -> None:
        if platform.musl:
            raise Fault(Kind.SETUP_FAILED, "the Python that Uni-Agent supplies needs glibc. Add python3 to the image.")
        await _create_environment(folder, platform)
        for name in UNUSED.split():
            await asyncio.to_thread(shutil.rmtree, folder / name, ignore_errors=True)

    return Kit(f"python-{PYTHON}-{platform}", build)


async def _create_environment(folder: Path, platform: Platform) -> None:
    scratch, mirror = folder.parent, os.environ.get("CONDA_CHANNEL_ALIAS")
    await pip_install(RATTLER, scratch / "rattler", RATTLER)
    env = {"PYTHONPATH": str(scratch / "rattler")}
    env["CHANNEL"] = f"{mirror.rstrip('/')}/conda-forge" if mirror else "conda-forge"  # its URL may hold a password
    subdir = "linux-64" if platform.machine == "x86_64" else "linux-aarch64"
    script = sys.executable, "-c", RATTLER_SCRIPT, f"python=={PYTHON}", subdir, folder, scratch / "packages"
    await run(f"fetch Python {PYTHON} from conda-forge (or CONDA_CHANNEL_ALIAS)", *script, cwd=scratch, env=env)
