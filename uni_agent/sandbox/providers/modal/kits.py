"""Kits on a Modal volume: one upload, however many sandboxes unpack it."""

from __future__ import annotations

import asyncio
import shutil
import tempfile
from pathlib import Path
from typing import Any

from uni_agent.errors import Kind
from uni_agent.sandbox.providers.modal.sdk import call, sdk
from uni_agent.sandbox.providers.programs import image_lock
from uni_agent.sandbox.sharing import once

VOLUME = "uni-agent-kits"
MOUNT = "/.uni-agent/kit-volume"


def volume() -> Any:
    return sdk().Volume.from_name(VOLUME, create_if_missing=True)


async def publish(kit: Path) -> str:
    """Have the volume hold the kit as an archive, which keeps modes and links. Returns its path in a sandbox."""
    name = f"{kit.name}.tar"  # a kit's name changes whenever its contents do

    async def upload() -> None:
        store = volume()
        if name in {entry.path.lstrip("/") for entry in await store.listdir.aio("/")}:
            return
        with tempfile.TemporaryDirectory(prefix="uni-agent-kit-") as folder:
            archive = await asyncio.to_thread(shutil.make_archive, f"{folder}/kit", "tar", kit.resolve())
            async with store.batch_upload.aio(force=True) as batch:
                batch.put_file(archive, f"/{name}")

    async def upload_locked() -> None:
        async with image_lock(f"{VOLUME}/{name}"):  # this machine's other workers wait
            await call(Kind.SANDBOX_START, f"store {kit.name} on a volume", upload)

    await once(("modal kit", name), upload_locked)
    return f"{MOUNT}/{name}"
