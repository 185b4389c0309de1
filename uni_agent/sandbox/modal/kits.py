"""Kits on a Modal volume: one upload, however many sandboxes unpack it."""

from __future__ import annotations

import asyncio
import hashlib
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from uni_agent.errors import Kind
from uni_agent.sandbox.modal.sdk import call, sdk
from uni_agent.sandbox.pumped import once

VOLUME = "uni-agent-kits"
MOUNT = "/.uni-agent/kit-volume"


def volume() -> Any:
    return sdk().Volume.from_name(VOLUME, create_if_missing=True)


async def publish(kit: Path) -> str:
    """Have the volume hold the kit as an archive, which keeps modes and links. Returns its path in a sandbox."""

    async def work() -> str:
        with tempfile.TemporaryDirectory(prefix="uni-agent-kit-") as folder:
            archive = Path(folder, "kit.tar")
            name = await asyncio.to_thread(_pack, kit, archive)
            await call(Kind.SANDBOX_START, f"store {kit.name} on a volume", lambda: _upload(archive, name))
        return f"{MOUNT}/{name}"

    return await once(("modal kit", kit), work)


def _pack(kit: Path, archive: Path) -> str:
    """The same files give the same archive, and so the same name, on every machine."""

    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.mtime = entry.uid = entry.gid = 0
        entry.uname = entry.gname = ""
        return entry

    with tarfile.open(archive, "w") as tar:
        tar.add(kit.resolve(), ".", filter=plain)
    with open(archive, "rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}.tar"


async def _upload(archive: Path, name: str) -> None:
    store = volume()
    if name not in {entry.path for entry in await store.listdir.aio("/")}:
        async with store.batch_upload.aio(force=True) as batch:
            batch.put_file(archive, f"/{name}")
