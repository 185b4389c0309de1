"""The host folders that local sandboxes write to. Their parent folder is removed when the last of them stops."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import functools
import glob
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from uni_agent.sandbox.providers.local.cgroups import Cgroup, base_cgroup

PREFIX = "uni-agent-sandboxes."
# What programs need of the host's /etc. Nothing here names the host or its users.
ETC = (
    "alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release", "debian_version",
    "protocols", "services", "mime.types", "locale.alias", "terminfo", "python3*", "java-*", "crypto-policies",
    "ssl/certs/ca-certificates.crt", "ssl/cert.pem", "ssl/openssl.cnf", "pki/tls/cert.pem",
    "pki/ca-trust/extracted/pem",
)  # fmt: skip
SYSTEM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libx32")
OWN_FILES = {
    "passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


def scratch_root() -> Path:
    folder = os.environ.get("UNI_AGENT_SANDBOX_DIR") or tempfile.gettempdir()
    return _resolved(os.path.abspath(os.path.expanduser(folder)))


@functools.lru_cache(maxsize=8)
def _resolved(folder: str) -> Path:
    return Path(folder).resolve()


class Scratch:
    """The parent folder and cgroup of one run's sandboxes on one event loop. A lock tells `clean` that it is in use."""

    def __init__(self, loop: asyncio.AbstractEventLoop, root: Path, label: str) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self._key = (loop, root, label)
        self.cgroup = base_cgroup().create_parent()
        try:
            self.path = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{label}~", dir=root))
        except OSError:
            self.cgroup.remove()
            raise
        self._lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._numbers = itertools.count()
        self._users = 0
        self._system: Path | None = None

    @classmethod
    def acquire(cls, label: str) -> Scratch:
        key = (asyncio.get_running_loop(), scratch_root(), label)
        if key not in _open:
            _open[key] = cls(*key)
        _open[key]._users += 1
        return _open[key]

    def new_folder(self) -> Path:
        folder = self.path / str(next(self._numbers))
        folder.mkdir()
        return folder

    def system_layer(self) -> Path:
        """The lowest layer of a sandbox that borrows the host's system."""
        if not self._system:
            self._system = _build_system_layer(Path(tempfile.mkdtemp(prefix="system", dir=self.path)))
        return self._system

    async def release(self, folder: Path | None, cgroup: Cgroup) -> None:
        """Remove one sandbox's folder and cgroup, and after the last sandbox their parents."""
        if folder:
            await asyncio.to_thread(_remove, folder, cgroup)
        self._users -= 1
        if not self._users:
            del _open[self._key]
            await asyncio.to_thread(_remove, self.path, self.cgroup)
            os.close(self._lock)


_open: dict[tuple[asyncio.AbstractEventLoop, Path, str], Scratch] = {}


def _remove(folder: Path, cgroup: Cgroup) -> None:
    cgroup.remove()
    remove_tree(folder)


def _build_system_layer(layer: Path) -> Path:
    for name in ("usr", "etc", "root", "home", "testbed", "opt", "run", "var/tmp", "tmp", "proc", "dev"):
        (layer / name).mkdir(parents=True)
    for name in ("tmp", "var/tmp"):
        (layer / name).chmod(0o1777)
    for name in SYSTEM_FOLDERS:
        if os.path.islink(f"/{name}"):
            (layer / name).symlink_to(os.readlink(f"/{name}"))
    for source in (Path(match) for pattern in ETC for match in glob.glob(f"/etc/{pattern}")):
        target = layer / source.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError, FileNotFoundError):
            if source.is_dir():
                _copy_folder(str(source), str(target))
            else:
                shutil.copyfile(source, target)
    for name, text in OWN_FILES.items():
        (layer / "etc" / name).write_text(text)
    return layer


def _copy_folder(source: str, target: str) -> None:
    """Without modes and times, which take `shutil.copytree` most of its time on the hundreds of links in /etc."""
    os.mkdir(target)
    for entry in list(os.scandir(source)):
        with contextlib.suppress(PermissionError, FileNotFoundError):
            if entry.is_symlink():
                os.symlink(os.readlink(entry), f"{target}/{entry.name}")
            elif entry.is_dir():
                _copy_folder(entry.path, f"{target}/{entry.name}")
            elif entry.is_file():
                shutil.copyfile(entry, f"{target}/{entry.name}")


def remove_tree(folder: Path) -> None:
    """Remove a folder, whatever modes and depth the sandbox left in it."""
    with contextlib.suppress(OSError, RecursionError):
        shutil.rmtree(folder)
        return
    for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
        subprocess.run([*command, "--", folder], capture_output=True, check=False)


def remove_abandoned(label: str | None) -> int:
    """Remove this user's folders whose owner has died. The processes died with the owner."""
    removed = 0
    for folder in scratch_root().glob(f"{PREFIX}{glob.escape(label) if label else '*'}~*"):
        try:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            continue
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_uid == os.getuid():
                removed += sum(name.isdigit() for name in os.listdir(lock))
                remove_tree(folder)
        except BlockingIOError:
            pass
        finally:
            os.close(lock)
    return removed
