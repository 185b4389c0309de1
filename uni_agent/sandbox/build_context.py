"""The files from which a provider builds an image: a Dockerfile and its context, as `SandboxSpec.build` holds them."""

from __future__ import annotations

import contextlib
import hashlib
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from uni_agent.errors import BadInput


class WithMode(bytes):
    """The contents of a file together with its mode. With a folder's mode it stands for a folder."""

    mode: int

    @classmethod
    def of(cls, data: bytes, mode: int) -> WithMode:
        member = cls(data)
        member.mode = mode
        return member


def _mode(data: bytes) -> int:
    """Plain bytes have no mode, so scripts and programs are recognised by their first bytes."""
    return data.mode if isinstance(data, WithMode) else 0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644


def validate_context(files: Mapping[str, bytes]) -> None:
    if "Dockerfile" not in files:
        raise BadInput("the task's build context has no Dockerfile. Add one, or name an image.")
    for name in files:
        path = PurePosixPath(name)
        if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in name:
            raise BadInput(f"the build context's path {name!r} leads out of it. Make it a relative path.")


def context_hash(files: Mapping[str, bytes], salt: str = "") -> str:
    listing = sorted((name, _mode(data), hashlib.sha256(data).hexdigest()) for name, data in files.items())
    return hashlib.sha256(repr((listing, salt)).encode()).hexdigest()[:24]


@contextlib.contextmanager
def context_folder(files: Mapping[str, bytes]) -> Iterator[Path]:
    """Write a build context to a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="uni-agent-build-") as folder:
        for name, data in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISDIR(mode := _mode(data)):
                path.mkdir(exist_ok=True)
                mode |= 0o700
            else:
                path.write_bytes(data)
            path.chmod(mode & 0o777)
        yield Path(folder)
