"""Creating a cgroup for each local sandbox, always below the cgroup that this process is in."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from uni_agent.sandbox.ownership import current_owner, has_died
from uni_agent.sandbox.providers.cgroups import COUNTER_FILES, UNIFIED, Counters, own_cgroups, read_small
from uni_agent.sandbox.providers.host import Resource, limited_cgroups

CONTROLLERS = ("memory", "pids", "cpu")
PREFIX = "uni-agent."
RUNNER = "uni-agent-runner"  # in version 2 a cgroup holds processes or limited children, so this process moves here
CPU_PERIOD = 100_000  # microseconds

_setting_up = threading.Lock()


class Cgroup:
    """One cgroup. It has a folder for each controller that can be used, and in version 2 they are all the same."""

    def __init__(self, version: int, folders: Mapping[str, Path]) -> None:
        self.version = version
        self.folders = folders
        self._distinct = list(dict.fromkeys(folders.values()))

    def _child(self, name: str) -> Cgroup:
        return Cgroup(self.version, {controller: folder / name for controller, folder in self.folders.items()})

    def _create(self, name: str, settings: Mapping[str, object]) -> Cgroup:
        child = self._child(name)
        try:
            for folder in child._distinct:
                folder.mkdir()
            for file, value in settings.items():
                child._write(file, value)
        except OSError:
            child.remove()
            raise
        return child

    def _write(self, file: str, value: object) -> None:
        controller = file.partition(".")[0]
        for folder in self._distinct if controller == "cgroup" else filter(None, [self.folders.get(controller)]):
            try:
                _write(f"{folder}/{file}", value)
            except OSError as error:
                # The kernel may lack swap accounting, and version 1 refuses a quota above an ancestor's.
                if error.errno != errno.ENOENT and file != "cpu.cfs_quota_us":
                    raise

    def create_parent(self) -> Cgroup:
        """A cgroup for many sandboxes. Together they get one process's share of each core, so the runner keeps its."""
        name, cores = f"{PREFIX}{current_owner()}.{os.urandom(4).hex()}", len(os.sched_getaffinity(0))
        if self.version == 1:
            return self._create(name, {"cpu.shares": min(1024 * cores, 262_144)})
        enable = " ".join(f"+{controller}" for controller in self.folders)
        return self._create(name, {"cpu.weight": min(100 * cores, 10_000), "cgroup.subtree_control": enable})

    def create_limited(self, name: str, limits: Mapping[Resource, int], cpu: float | None) -> Cgroup:
        """A cgroup for one sandbox. It has the same share of the CPU as its siblings, and `cpu` cores at most."""
        memory, quota = limits[Resource.MEMORY], cpu and max(1000, int(cpu * CPU_PERIOD))
        settings: dict[str, object] = {"pids.max": min(limits[Resource.PROCESSES], 1 << 22)}
        if self.version == 1:
            settings |= {"memory.limit_in_bytes": memory, "memory.memsw.limit_in_bytes": memory}
            settings |= {"cpu.cfs_quota_us": quota} if quota else {}
        else:
            settings |= {"memory.max": memory, "memory.swap.max": 0}
            settings |= {"cpu.max": f"{quota} {CPU_PERIOD}"} if quota else {}
        return self._create(name, settings)

    @property
    def entry_files(self) -> list[Path]:
        """A process with one thread joins by writing 0 to each. Unlike `cgroup.procs`, `tasks` takes no global lock."""
        return [folder / ("tasks" if self.version == 1 else "cgroup.procs") for folder in self._distinct]

    def counters(self) -> Counters:
        """The peaks and limits are read only if the kernel has stepped in, since this runs for every failing grade."""
        events = Counters.parse(
            self._read("pids.events", "memory.oom_control" if self.version == 1 else "memory.events")
        )
        return Counters.parse(self._read(*COUNTER_FILES)) if events.oom_kills or events.failed_forks else events

    def _read(self, *names: str) -> dict[str, str]:
        files = {}
        for name in names:
            with contextlib.suppress(KeyError, OSError):
                files[name] = read_small(f"{self.folders[name.partition('.')[0]]}/{name}")
        return files

    def remove(self) -> None:
        """Remove it, waiting a while for killed processes to exit. `remove_abandoned` gets what this leaves."""
        give_up = time.monotonic() + 10
        for folder in self._distinct:
            while not _try_remove(folder) and time.monotonic() < give_up:
                time.sleep(0.01)

    def remove_abandoned(self) -> None:
        """Remove the cgroups that dead Uni-Agent processes left below this one."""
        for parent in (path for folder in self._distinct for path in folder.glob(f"{PREFIX}*")):
            if has_died(parent.name.split(".")[1]):
                for folder, _, _ in os.walk(parent, topdown=False):
                    _try_remove(Path(folder))


def _write(path: Path | str, value: object) -> None:
    file = os.open(path, os.O_WRONLY)
    try:
        os.write(file, str(value).encode())
    finally:
        os.close(file)


def _try_remove(folder: Path) -> bool:
    """False while it still holds a process."""
    try:
        folder.rmdir()
    except OSError as error:
        return error.errno != errno.EBUSY
    return True


def base_cgroup() -> Cgroup:
    """The cgroup under which this process may create others. Where there is none, it has no controllers."""
    if os.environ.get("UNI_AGENT_CGROUPS") == "off":
        return Cgroup(0, {})
    with _setting_up:
        return _find_base()


@functools.cache
def _find_base() -> Cgroup:
    own = own_cgroups()
    base = Cgroup(1, {name: own[name][0] for name in CONTROLLERS if name in own and os.access(own[name][0], os.W_OK)})
    try:
        if UNIFIED in own and not own.keys() & set(CONTROLLERS):
            base = _unified_base(own[UNIFIED][0])
        base.create_parent().remove()  # some containers show cgroups that cannot be used
    except (OSError, subprocess.SubprocessError):
        return Cgroup(0, {})
    base.remove_abandoned()
    return base


def _unified_base(own: Path) -> Cgroup:
    """Version 2 lets us limit sandboxes only below a cgroup that we may write to and share with no other program."""
    if own.name == RUNNER:  # our parent process has prepared it
        own = own.parent
    elif (own / "cgroup.type").exists():  # only the root lacks this file, and may hold processes and children at once
        if not _is_ours(own):
            own = _delegated_scope(own)
        (own / RUNNER).mkdir(exist_ok=True)
        _write(own / RUNNER / "cgroup.procs", 0)
    available = [name for name in (own / "cgroup.controllers").read_text().split() if name in CONTROLLERS]
    _write(own / "cgroup.subtree_control", " ".join(f"+{name}" for name in available))
    return Cgroup(2, dict.fromkeys(available, own))


def _is_ours(own: Path) -> bool:
    """Root can write to any unit's cgroup, but systemd stops a unit that it did not delegate at the first OOM kill."""
    is_undelegated = own.suffix in (".service", ".scope") and not os.geteuid()
    is_undelegated = is_undelegated and not {"trusted.delegate", "user.delegate"} & set(os.listxattr(own))
    is_alone = read_small(own / "cgroup.procs").split() == [str(os.getpid())]
    return is_alone and os.access(own, os.W_OK) and not is_undelegated


def _delegated_scope(own: Path) -> Path:
    """Ask systemd to move this process from a login session or a terminal into a scope that is ours to divide."""
    has_memory_limit = any(resource is Resource.MEMORY for resource, _, _ in limited_cgroups())
    if own.suffix != ".scope" or has_memory_limit or not shutil.which("busctl"):
        raise PermissionError("a process must not leave the service, job or container that it was started in")
    name = f"uni-agent-{os.getpid()}-{os.urandom(4).hex()}.scope"
    call = ["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"]
    call += ["StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail"]
    call += ["2", "PIDs", "au", "1", str(os.getpid()), "Delegate", "b", "true", "0"]
    if os.geteuid():
        _keep_session_open()
    bus = "--user" if os.geteuid() else "--system"
    subprocess.run(["busctl", bus, "call", *call], capture_output=True, check=True, timeout=30)
    give_up = time.monotonic() + 10
    while (scope := own_cgroups()[UNIFIED][0]).name != name:
        if time.monotonic() > give_up:
            raise TimeoutError(f"systemd did not start {name}")
        time.sleep(0.01)
    limited_cgroups.cache_clear()
    return scope


def _keep_session_open() -> None:
    """Leave a process behind until this one ends. When a user's last session is empty, systemd ends their scopes."""
    theirs, _never_closed = os.pipe()
    quiet = subprocess.DEVNULL
    script = "exec 3<&0; read _ <&3 &"
    try:
        subprocess.run(script, shell=True, stdin=theirs, stdout=quiet, stderr=quiet, start_new_session=True, check=True)
    finally:
        os.close(theirs)
