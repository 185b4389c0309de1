"""Copy a task's artifacts from the agent's sandbox to that of a separate verifier.

The agent controls the program that packs them. So each archive is rewritten in memory, never unpacked on the host.
"""

from __future__ import annotations

import asyncio
import io
import posixpath
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import Sandbox
from uni_agent.sandbox.quoting import quote
from uni_agent.sandbox.sandbox import FILE_TIMEOUT
from uni_agent.tasks.harbor.metadata import Artifact
from uni_agent.tasks.harbor.staging import SYSTEM_PATH, must

ALWAYS_COPIED = "/logs/artifacts"
MAX_BYTES = 256 << 20  # of all archives together
ABSENT = 20


@dataclass(frozen=True)
class Collected:
    path: str
    is_folder: bool
    archive: bytes


async def collect(sandbox: Sandbox, declared: Sequence[Artifact]) -> list[Collected]:
    """As in Harbor, an artifact that is not there is passed over, and the tests judge its absence."""
    if not any(artifact.source == ALWAYS_COPIED for artifact in declared):
        declared = [Artifact(source=ALWAYS_COPIED), *declared]
    found, room = [], MAX_BYTES
    for artifact in declared:
        done = await sandbox.exec(_packing(artifact), user="", limit=room, timeout=FILE_TIMEOUT, split_stderr=True)
        if done.status == ABSENT:
            continue
        try:
            if done.cut:
                raise ValueError(f"the artifacts are larger than {MAX_BYTES >> 20} MiB")
            if done.status not in (0, 1):  # 1 means that a file changed while it was read
                raise ValueError("it took too long" if done.timed_out else f"tar ended with status {done.status}")
            found.append(await asyncio.to_thread(sanitize, artifact.source, done.output))
        except (ValueError, RecursionError, tarfile.TarError) as error:
            await sandbox.provider.check()
            raise Fault(Kind.GRADING_FAILED, f"cannot copy the artifact {artifact.source}: {error}") from None
        room -= len(done.output)
    return found


def _packing(artifact: Artifact) -> str:
    folder, name = posixpath.split(artifact.source)
    excludes = " ".join(quote(f"--exclude={pattern}") for pattern in artifact.exclude)
    return f"""{SYSTEM_PATH}p={quote(artifact.source)}
    if [ -d "$p" ]; then tar -cf - {excludes} -C "$p" .
    elif [[ -f $p && ! -L $p ]]; then tar -cf - -C {quote(folder)} {quote(f"./{name}")}
    else exit {ABSENT}; fi"""


def sanitize(path: str, archive: bytes) -> Collected:
    """Leave out what Harbor does: owners, setuid bits, special files, and links that lead out of the artifact."""
    output, room = io.BytesIO(), MAX_BYTES
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as source, tarfile.open(None, "w", output) as target:
        first = source.next()
        is_folder = not (first and first.isreg())
        kept = {"": tarfile.DIRTYPE}
        for member in source:
            name = member.name.removeprefix("./")
            if not (is_folder or name == posixpath.basename(path)) or not _is_safe(name, member, kept):
                continue
            copy = tarfile.TarInfo(name)
            copy.type = kept[name] = tarfile.REGTYPE if member.isreg() else member.type
            copy.mode = 0o755 if member.isdir() else member.mode & 0o755 | 0o600
            copy.mtime, copy.size = member.mtime, member.size if member.isreg() else 0
            copy.linkname = member.linkname.removeprefix("./") if member.islnk() else member.linkname
            if (room := room - copy.size) < 0:  # a sparse file is larger than its archive
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
            target.addfile(copy, source.extractfile(member) if member.isreg() else None)
    return Collected(path, is_folder, output.getvalue())


def _is_safe(name: str, member: tarfile.TarInfo, kept: Mapping[str, bytes]) -> bool:
    parent, _, last = name.rpartition("/")
    if name.startswith("/") or last in ("", ".", "..") or name in kept or kept.get(parent) != tarfile.DIRTYPE:
        return False
    if member.islnk():
        return kept.get(member.linkname.removeprefix("./")) == tarfile.REGTYPE
    if member.issym():  # ".." may only come first: after another link it could lead anywhere
        steps = [step for step in member.linkname.split("/") if step not in ("", ".")]
        up = steps.count("..")
        return not member.linkname.startswith("/") and up <= name.count("/") and ".." not in steps[up:]
    return member.isreg() or member.isdir()


async def place(sandbox: Sandbox, artifacts: Sequence[Collected], owner: str) -> None:
    """Put each artifact at the path that it came from. A folder replaces all that the image has there."""
    for artifact in artifacts:
        path = quote(artifact.path)
        folder = path if artifact.is_folder else quote(posixpath.dirname(artifact.path))
        script = f"[ -d {folder} ] || rm -f {folder}; mkdir -p {folder}; chmod a+rwx {folder}\n"
        script += f"shopt -s dotglob nullglob; rm -rf {path}{'/*' * artifact.is_folder}\n"
        script += f"tar -xf - -C {folder}\n" + (f"chown -hR -- {quote(owner)} {path}" if owner else "")
        await must(sandbox, Kind.GRADING_FAILED, f"write the artifact {artifact.path}", script, artifact.archive)
