"""The images that we pulled for the local provider: pulled when a sandbox needs one, and removed past the budget."""

from __future__ import annotations

import asyncio
import os
from pathlib import Path

from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.sandbox.image_cache import CachedImage, ImageCache, Record, Records
from uni_agent.sandbox.image_map import is_on_loopback
from uni_agent.sandbox.providers import settings
from uni_agent.sandbox.providers.local import pull
from uni_agent.sandbox.providers.local.images import image_folder, images_folder
from uni_agent.sandbox.providers.local.scratch import remove_tree
from uni_agent.sandbox.sharing import shared

PULLS_AT_ONCE = 8  # in each process of a run
REMOVING = ".removing-"


class LocalCache(ImageCache):
    def record_files(self) -> list[Path]:
        """An image that the user has linked to under another name is the user's."""
        entries = list(self.folder.glob("[!.]*"))
        linked = {os.path.realpath(entry) for entry in entries if entry.is_symlink()}
        return [entry / pull.RECORD for entry in entries if os.path.realpath(entry) not in linked]

    def records(self) -> Records:
        """A copy that the user made of an image has its record, but another name."""
        found = super().records().items()
        return {path: record for path, record in found if image_folder(record.reference).name == path.parent.name}

    async def disk(self) -> Path:
        return self.folder

    async def remove(self, path: Path, record: Record) -> bool:
        path.parent.rename(self.folder / f"{REMOVING}{os.urandom(8).hex()}")  # so that it is gone whole, and at once
        for folder in self.folder.glob(f"{REMOVING}*"):  # also what a killed process left
            await asyncio.to_thread(remove_tree, folder)
        return True


class LocalImage(CachedImage):
    def __init__(self, reference: str) -> None:
        super().__init__(LocalCache(images_folder()), image_folder(reference) / pull.RECORD)
        self.reference = reference

    def is_there(self) -> bool:
        return os.path.isdir(self.record.with_name("rootfs"))

    async def ensure(self) -> None:
        """With pulls turned off, a missing image is left for `find_image` to report."""
        while True:
            was_there = self.is_there()
            await self.lock()
            if (was_there and self.is_there()) or not settings.pulls_missing_images():
                return
            async with shared(("local pull", self.record), asyncio.Lock):
                if not self.is_there():
                    async with shared("local pulls", lambda: asyncio.Semaphore(PULLS_AT_ONCE)):
                        await self.pull_within_budget(self._pull_for_a_sandbox)

    async def _pull_for_a_sandbox(self) -> None:
        try:
            pull.require_tools()
            await pull.pull(self.reference, self, verify_tls=not is_on_loopback(self.reference))
        except (Fault, BadInput, OSError) as error:
            raise Fault(
                error.kind if isinstance(error, Fault) else pull.kind_of(str(error), Kind.IMAGE_MISSING),
                f"image '{self.reference}' is missing: there is no {self.record.parent}/rootfs, and it cannot be "
                f"pulled: {str(error).rstrip('.')}. Fetch it with `uni-agent images pull`, or set UNI_AGENT_IMAGES to "
                "the folder that has it.",
            ) from None
