"""Kits are programs to put into sandboxes. Each is fetched once per machine, and then shared or uploaded."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import shutil
import tarfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.sandbox.provider import KITS, SandboxSpec, cache_folder
from uni_agent.sandbox.quoting import quote
from uni_agent.sandbox.sandbox import SPAWN_TIMEOUT, Sandbox
from uni_agent.sandbox.sharing import file_lock

UPLOAD_TIMEOUT = 3600


@dataclass(frozen=True)
class Platform:
    """An image's CPU architecture, and whether its C library is musl."""

    machine: str = "x86_64"  # or "aarch64"
    musl: bool = False

    def __str__(self) -> str:
        return self.machine + "-musl" * self.musl


@dataclass(frozen=True)
class Kit:
    """A program to put into sandboxes: the name of its cache folder, and a coroutine that fills that folder."""

    name: str  # of its folder. It must change whenever the contents do
    build: Callable[[Path], Awaitable[None]]  # makes the folder that it is given; its parent is scratch space


_failures: dict[Path, tuple[float, Fault]] = {}  # each kit's last failure, which those who waited for it share


def kits_folder() -> Path:
    return cache_folder().absolute() / "kits"


def with_kits(spec: SandboxSpec) -> SandboxSpec:
    """The spec of a sandbox that can be given kits without an upload."""
    if spec.kits:
        return spec
    folder = kits_folder()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir() or not (nearest == folder or os.access(nearest, os.W_OK)):
        raise BadInput(
            f"an agent's CLI is kept in {folder}, which cannot be made. Set XDG_CACHE_HOME to another folder."
        )
    return dataclasses.replace(spec, kits=folder)


async def platform_of(sandbox: Sandbox) -> Platform:
    script = 'echo "${BASH_VERSINFO[5]}"'  # such as x86_64-pc-linux-gnu
    said = (await sandbox.exec(script, user="", timeout=SPAWN_TIMEOUT, tidy=True)).text.strip()
    machine = said.partition("-")[0]
    if machine not in ("x86_64", "aarch64"):
        raise Fault(Kind.SETUP_FAILED, f"the image is for '{said[:80]}', but only x86_64 and aarch64 are supported")
    return Platform(machine, "musl" in said)


async def install(sandbox: Sandbox, kit: Kit) -> str:
    """Put the kit into the sandbox, outside any task's folder, and return its path there."""
    folder = await fetch(kit, sandbox.spec.kits)
    if sandbox.spec.kits and await sandbox.provider.share_kit(kit.name):
        return f"{KITS}/{kit.name}"

    async def pack(archive: Path) -> None:
        await asyncio.to_thread(_pack, folder, archive)

    return await _upload(sandbox, await fetch(Kit(f"{kit.name}.tar.gz", pack), folder.parent), kit.name)


async def fetch(kit: Kit, kits: Path | None = None) -> Path:
    """The kit's folder on this machine. If it is missing, one process builds it, atomically, while the others wait."""
    target = (kits or kits_folder()) / kit.name
    if target.exists():
        return target
    asked = time.monotonic()
    scratch = target.with_name(f".{kit.name}.partial")
    async with file_lock(target.with_name(f".{kit.name}.lock")):
        if target.exists():
            return target
        if (failure := _failures.get(target)) and failure[0] > asked:
            raise Fault(failure[1].kind, failure[1].message)
        await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            await kit.build(scratch / "kit")
            await asyncio.to_thread(_make_readable, scratch / "kit")
            (scratch / "kit").rename(target)
        except Fault as fault:
            _failures[target] = time.monotonic(), Fault(fault.kind, fault.message)
            raise
        finally:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
    return target


def _make_readable(folder: Path) -> None:
    """A sandbox may run as any user, whatever the host's umask was."""
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def _pack(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        tar.add(folder.resolve(), ".")


async def _upload(sandbox: Sandbox, archive: Path, name: str) -> str:
    """Stream the archive, so that hundreds of rollouts do not each hold it in memory."""
    said = bytearray()
    channel = await sandbox.open_channel("")
    try:
        await channel.send(f"""kit={quote(f"{KITS}/{name}")}
        mkdir -p "$kit" 2>/dev/null || {{ kit=/tmp$kit; mkdir -p "$kit"; }}
        said=$(head -c {os.path.getsize(archive)} | {{ tar -xzof - -C "$kit" 2>&1; s=$?; cat >/dev/null; exit $s; }}) \
          || {{ kit=; echo "${{said: -500}}"; }}
        {channel.frame("%s", '"$kit"')}""")
        async with asyncio.timeout(UPLOAD_TIMEOUT):
            with open(archive, "rb") as file:
                while chunk := file.read(1 << 20):
                    await channel.stream.write(chunk)
            path = await channel.until_frame(said.extend)
    except TimeoutError:
        raise Fault(Kind.SANDBOX_START, f"the upload of {name} took over {UPLOAD_TIMEOUT} s") from None
    finally:
        await sandbox.close_channel(channel)
    if not path:
        await sandbox.check()
        reason = said.decode(errors="replace").strip()
        raise Fault(Kind.SETUP_FAILED, f"cannot unpack {name} in the sandbox, which needs tar and gzip: {reason}")
    return path.decode()
