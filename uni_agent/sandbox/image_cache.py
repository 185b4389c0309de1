"""Keep the images that we pulled within a disk budget, by removing the least recently used.

Each such image has a record, a small file. An image with no record is the user's own and is never removed. A record's
modification time is the image's last use. Every process that uses the image holds a shared lock on the record, and
removal takes an exclusive one, so a process that is killed leaves nothing to repair.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import logging
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import orjson

from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.sandbox.providers import settings
from uni_agent.sandbox.sharing import shared
from uni_agent.schema import Config, parse

GB = 1 << 30
UNSEEN_DISK_BUDGET = 100 * GB  # the default for a daemon on another machine, whose disk we cannot measure

log = logging.getLogger("uni_agent.sandbox")
_over_budget: dict[Path, ImageCache] = {}  # the caches that this process filled, and could not trim enough


class Record(Config):
    format_version: Literal[1] = 1
    reference: str
    layers: dict[str, int]  # the bytes of each. Images that share a layer have the same key for it
    identity: str = ""  # tells this image from one that the user has since put under its name


Records = dict[Path, Record]  # by file, the least recently used first


def size_of(records: Iterable[Record]) -> int:
    return sum({layer: size for record in records for layer, size in record.layers.items()}.values())


def read_record(path: Path) -> Record | None:
    try:
        return parse(Record, orjson.loads(path.read_bytes()))
    except (OSError, ValueError, BadInput):
        return None


@contextlib.contextmanager
def _claim(record: Path) -> Iterator[bool]:
    """Whether no process uses this image. If so, none can begin to until the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(record.open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_unused = os.path.samestat(os.fstat(file.fileno()), record.stat())
        except OSError:
            is_unused = False
        yield is_unused


class ImageCache(ABC):
    """The images that we pulled into one folder or one daemon."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # below which the records are

    @abstractmethod
    def record_files(self) -> Iterable[Path]: ...

    @abstractmethod
    async def disk(self) -> Path | None:
        """A folder on the disk that holds the images, if that is on this machine."""

    @abstractmethod
    async def remove(self, path: Path, record: Record) -> bool:
        """Remove an image and its record, or return False if it must stay."""

    def records(self) -> Records:
        found = []
        for path in self.record_files():
            with contextlib.suppress(OSError):
                if record := read_record(path):
                    found.append((path.stat().st_mtime_ns, path, record))
        return {path: record for _, path, record in sorted(found)}

    async def budget(self, records: Records) -> int:
        """By default, half of the space that the disk would have free without these images."""
        if gigabytes := settings.image_budget_gb():
            return int(gigabytes * GB)
        disk = await self.disk()
        return (shutil.disk_usage(disk).free + size_of(records.values())) // 2 if disk else UNSEEN_DISK_BUDGET

    async def trim(self, spare: Container[str] = ()) -> int:
        """Remove images until the rest fit the budget, but none in use or in `spare`. Returns how many it removed."""
        async with shared(("trim images", self.folder), asyncio.Lock):
            if not (records := await asyncio.to_thread(self.records)):
                return 0
            budget, size, removed = await self.budget(records), size_of(records.values()), 0
            for path, record in list(records.items()):
                if size <= budget:
                    break
                with _claim(path) as is_unused:
                    if is_unused and record.reference not in spare and await self.remove(path, record):
                        log.info("removed %s, to keep images within %.3g GB", record.reference, budget / GB)
                        removed += 1
                if not path.exists():  # another process may be trimming too
                    del records[path]
                    size = size_of(records.values())
            if size > budget:
                _over_budget[self.folder] = self
            return removed

    async def has_room(self) -> bool:
        """Whether one more image of the usual size fits the budget beside those in use."""

        def in_use(path: Path) -> bool:
            with _claim(path) as is_unused:
                return not is_unused

        async with shared(("trim images", self.folder), asyncio.Lock):
            if not (records := await asyncio.to_thread(self.records)):
                return True
            used = await asyncio.to_thread(lambda: size_of(records[path] for path in records if in_use(path)))
        return used + size_of(records.values()) / len(records) <= await self.budget(records)


async def trim_what_was_in_use() -> None:
    """Call when sandboxes have stopped, to remove the images that were over the budget but still needed."""
    for folder in list(_over_budget):
        with contextlib.suppress(Fault, OSError, KeyError):
            await _over_budget.pop(folder).trim()


@dataclass
class _Hold:
    """One open record for all of an event loop's users of an image."""

    users: int = 0
    descriptor: int | None = None

    def replace(self, descriptor: int | None) -> None:
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                os.utime(self.descriptor)
            os.close(self.descriptor)
        self.descriptor = descriptor


class CachedImage(ABC):
    """An image that sandboxes need. Within `with image`, no process removes it once `lock` or `ensure` has found it."""

    def __init__(self, cache: ImageCache, record: Path) -> None:
        self.cache = cache
        self.record = record
        self._hold = shared(("image hold", record), _Hold)

    def __enter__(self) -> Self:
        self._hold.users += 1
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._hold.users -= 1
        if not self._hold.users:
            self._hold.replace(None)

    @abstractmethod
    async def ensure(self) -> None:
        """Pull the image unless it is there, and lock it. Raises a Fault if it cannot be had."""

    async def lock(self, draft: Path | None = None) -> None:
        """Mark the image as in use, if it is one of ours. `draft` is a file that is about to become its record."""
        while True:
            try:
                descriptor = os.open(draft or self.record, os.O_RDONLY)
            except OSError:
                return None
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:  # it is being removed
                os.close(descriptor)
                await asyncio.sleep(0.05)
                continue
            except OSError:  # on a file system with no locks, nothing can be claimed for removal either
                pass
            return self._hold.replace(descriptor)

    async def pull_within_budget(self, pull: Callable[[], Awaitable[None]]) -> None:
        """Images are removed only once a pull has worked or filled the disk, so a machine that is offline keeps all."""
        try:
            await pull()
        except Fault as fault:
            if fault.kind is not Kind.DISK_FULL or not await self.cache.trim():
                raise
            await pull()
        try:
            await self.cache.trim()
        except (Fault, OSError) as error:
            log.warning("Images may take more than their disk budget: %s", error)
