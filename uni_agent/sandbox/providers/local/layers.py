"""Share layers between the images that we pulled, with hard links. Each image stays a whole folder of its own."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Mapping
from pathlib import Path

import orjson

from uni_agent.sandbox.image_cache import Records

LAYERS = "layers"  # in an image's folder: its layers as they were downloaded
CHUNK = 1 << 20


def offer_downloads(records: Records, layout: Path) -> None:
    """Put the layers that we have into an OCI layout, so that skopeo does not download them again."""
    blobs = layout / "blobs/sha256"
    blobs.mkdir(parents=True)
    for layer, path in {layer: path for path, record in records.items() for layer in record.layers}.items():
        with contextlib.suppress(OSError):
            os.link(path.parent / LAYERS / layer, blobs / layer)


def keep_downloads(layout: Path, image: Path) -> dict[str, int]:
    """Move the image's layers into its folder. Returns the size of each by its digest, the lowest first."""
    blobs = layout / "blobs/sha256"
    (entry,) = orjson.loads((layout / "index.json").read_bytes())["manifests"]
    manifest = orjson.loads((blobs / entry["digest"].partition(":")[2]).read_bytes())
    names = dict.fromkeys(layer["digest"].partition(":")[2] for layer in manifest["layers"])
    (image / LAYERS).mkdir()
    for name in names:
        (blobs / name).rename(image / LAYERS / name)
    return {name: (image / LAYERS / name).stat().st_size for name in names}


def share(image: Path, downloads: Mapping[str, int], records: Records, name: str) -> dict[str, int]:
    """Replace the image's files by links to those of its closest relative. Returns the disk space of each layer.

    The space that the image adds is divided among its new layers, in proportion to their downloads.
    """
    in_common = {path: sum(downloads.get(layer, 0) for layer in record.layers) for path, record in records.items()}
    closest = max(filter(in_common.__getitem__, in_common), key=in_common.__getitem__, default=None)
    added = _link_equal_files(image, closest.parent if closest else None)
    known = {layer: size for record in records.values() for layer, size in record.layers.items() if layer in downloads}
    new = {layer: size + 1 for layer, size in downloads.items() if layer not in known} or {name: 1}
    return known | {layer: added * size // sum(new.values()) for layer, size in new.items()}


def _link_equal_files(image: Path, relative: Path | None) -> int:
    """Returns the bytes that are not shared. No symbolic link is followed, in either image."""
    added, folders = 0, [(str(image), str(relative) if relative else None)]
    counted: set[int] = set()  # files with several names
    while folders:
        folder, twin = folders.pop()
        before, names = os.stat(folder), os.listdir(folder)
        if ".git" in names:  # a new link changes a file's ctime, which git in a running sandbox takes for an edit
            twin = None
        for name in names:
            path, other = f"{folder}/{name}", twin and f"{twin}/{name}"
            ours, theirs = os.lstat(path), _status(other)
            if stat.S_ISDIR(ours.st_mode):
                folders.append((path, other if theirs and stat.S_ISDIR(theirs.st_mode) else None))
            elif other and theirs and (os.path.samestat(ours, theirs) or _link(path, ours, other, theirs, image)):
                continue
            if ours.st_ino not in counted:
                added += ours.st_blocks * 512
            if ours.st_nlink > 1:
                counted.add(ours.st_ino)
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    return added


def _status(path: str | None) -> os.stat_result | None:
    try:
        return os.lstat(path) if path else None
    except OSError:
        return None


def _link(path: str, ours: os.stat_result, other: str, theirs: os.stat_result, image: Path) -> bool:
    """Make `path` a link to `other`, if the two have the same content, mode, owner and modification time."""
    if not stat.S_ISREG(ours.st_mode) or _looks(ours) != _looks(theirs):
        return False
    try:
        with open(path, "rb") as first, open(other, "rb") as second:
            while chunk := first.read(CHUNK):
                if chunk != second.read(CHUNK):
                    return False
        os.link(other, spare := image.with_name("link"))
    except OSError:  # the relative has been removed meanwhile, or the file has too many links
        return False
    os.replace(spare, path)
    return True


def _looks(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_uid, status.st_gid
