"""What the providers of container images share: the main process, the marks of ownership, and Dockerfile contexts."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import math
import os
import socket
import stat
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from uni_agent.errors import BadInput
from uni_agent.sandbox.image_map import check_reference
from uni_agent.sandbox.provider import Provider, SandboxSpec

RUN = "uni-agent.run"
OWNER = "uni-agent.owner"
SERIAL = "uni-agent.sandbox"  # finds a sandbox whose creation was not answered

_dead_owner = contextvars.ContextVar[str | None]("dead_owner", default=None)


def main_process(lifetime: float) -> list[str]:
    """It outlives its timer being killed, reaps orphans while it waits, and ends when its time is up.

    Further arguments are a command to start beside it.
    """
    script = (
        '(($#)) && { "$@" & }; trap "" HUP INT QUIT TERM USR1 USR2; exec 3<> <(:); set -m; '
        f"while (((left = {math.ceil(lifetime)} - SECONDS) > 0)); do read -t $left -u 3 & wait $!; done; exit 0"
    )
    return ["bash", "--norc", "-c", script, "uni-agent"]


def marks(label: str) -> dict[str, str]:
    """The labels of a sandbox: its run, and the process that started it."""
    return {RUN: label, OWNER: owner()}


def owner() -> str:
    return f"{_place()}-{os.getpid()}-{_birth(os.getpid())}"


@contextlib.contextmanager
def only_of(dead_owner: str) -> Iterator[None]:
    """Within it, `clean` removes that process's sandboxes and no others: the caller vouches that it has died."""
    token = _dead_owner.set(dead_owner)
    try:
        yield
    finally:
        _dead_owner.reset(token)


def is_leftover(found: Mapping[str, str], label: str | None) -> bool:
    """Whether `clean` may remove a sandbox with these labels.

    Never if its process is seen to live. Where that cannot be seen (another user, another machine), only if the caller
    names its run, and so vouches that the run is over.
    """
    if RUN not in found or label not in (None, found[RUN]):
        return False
    if dead_owner := _dead_owner.get():
        return found.get(OWNER) == dead_owner
    place, _, process = found.get(OWNER, "").partition("-")
    pid, _, birth = process.partition("-")
    if place != _place() or not pid.isdecimal():
        return label is not None
    return _birth(int(pid)) != birth


@functools.cache
def _place() -> str:
    """The same for all processes of this user that can see each other's ids."""
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        machine = f"{socket.gethostname()} {uuid.getnode()}"
    return hashlib.sha256(f"{machine} {os.getuid()}".encode()).hexdigest()[:16]


def _birth(pid: int) -> str | None:
    """What tells a living process from an earlier one with its id, or None if there is none."""
    try:
        if not os.path.exists("/proc/self/stat"):
            os.kill(pid, 0)
            return "0"
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if fields[0] == b"Z" else fields[19].decode()


def validate_source(spec: SandboxSpec) -> None:
    """Refuse an image reference or a build context that is not one."""
    if spec.image:
        check_reference(spec.image)
    elif spec.build:
        if "Dockerfile" not in spec.build:
            raise BadInput("the task's build context has no Dockerfile. Add one, or name an image.")
        for name in spec.build:
            path = PurePosixPath(name)
            if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in name:
                raise BadInput(f"the build context's path {name!r} leads out of it. Make it a relative path.")


class WithMode(bytes):
    """A member of a build context whose mode is known. That of a folder makes it one."""

    mode: int

    @classmethod
    def of(cls, data: bytes, mode: int) -> WithMode:
        member = cls(data)
        member.mode = mode
        return member


def _mode(data: bytes) -> int:
    """Where none is given, scripts and programs are told by their first bytes."""
    return data.mode if isinstance(data, WithMode) else 0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644


def context_hash(files: Mapping[str, bytes], salt: str = "") -> str:
    listing = sorted((name, _mode(data), hashlib.sha256(data).hexdigest()) for name, data in files.items())
    return hashlib.sha256(repr((listing, salt)).encode()).hexdigest()[:24]


@contextlib.contextmanager
def context_folder(files: Mapping[str, bytes]) -> Iterator[Path]:
    """A build context on disk."""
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


async def output_of(provider: Provider, script: str) -> str:
    """Run a short script of the provider's own."""
    stream = await provider.spawn(script)
    try:
        output = b""
        while data := await stream.read():
            output += data
        return output.decode(errors="replace").removesuffix("\n")
    finally:
        await stream.close()


async def succeeds(provider: Provider, script: str) -> bool:
    return await output_of(provider, f"{{ {script}; }} >/dev/null && echo yes") == "yes"
