"""Open files in a log folder safely. The folder may be untrusted, so links that lead out of it are refused."""

from __future__ import annotations

import errno
import os
import stat
from pathlib import Path
from typing import BinaryIO


def inside(log_dir: Path, *names: str) -> Path:
    """The real path of a file or folder. One that is not in the log folder, links followed, is not found."""
    if not any("/" in name or "\0" in name or name in ("", ".", "..") for name in names):
        root = os.path.realpath(log_dir)
        path = Path(os.path.realpath(os.path.join(root, *names), strict=True))
        if path.is_relative_to(root):
            return path
    raise FileNotFoundError(errno.ENOENT, "Not in the log folder")


def open_inside(log_dir: Path, *names: str) -> BinaryIO:
    """Open a plain file. A pipe or a device is not found."""
    fd = os.open(inside(log_dir, *names), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise FileNotFoundError(errno.ENOENT, "Not a plain file")
    return os.fdopen(fd, "rb")
