"""The command line that starts one sandbox."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from uni_agent.errors import BadInput
from uni_agent.sandbox.provider import KITS, SandboxSpec
from uni_agent.sandbox.providers.host import Resource
from uni_agent.sandbox.providers.local.cgroups import Cgroup
from uni_agent.sandbox.providers.local.host_process import FIRST_FILE
from uni_agent.sandbox.providers.local.images import Image
from uni_agent.sandbox.providers.local.network import resolv_conf
from uni_agent.sandbox.providers.local.scratch import SYSTEM_FOLDERS, Scratch

PIPES = "/.uni-agent/pipes"
HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"

# Process 1 of the sandbox, which nothing inside can kill. It starts each process on a pair of named pipes, so that
# all inherit its limits: a process that entered from outside would get every capability back.
# It first joins its cgroups and closes every file that it inherited. Without `set -m` jobs would ignore SIGINT.
# The first byte on each pipe comes before any program of the image runs, and shows that the sandbox itself works.
INIT = f"""
for n in $2; do echo 0 >&$n || exit; done; ulimit $3
for n in /proc/1/fd/*; do n=${{n##*/}}; ((n > 2)) && eval "exec $n>&-"; done
cd -- "$1" || cd /; set -m; echo ready; exec >/dev/null 2>&1
while read -r n script; do eval "{{ echo; exec bash -c $script; }} >{PIPES}/$n.out <{PIPES}/$n.in &"; disown; done
"""


@dataclass(frozen=True)
class Overlay:
    target: str
    lowers: list[Path]  # the lowest first


@functools.cache
def find_bwrap(search_path: str | None) -> tuple[str, bool]:
    """The program, and whether it can mount overlays itself (from 0.11)."""
    if sys.platform != "linux":
        raise BadInput("the local provider needs Linux. Use --set sandbox.provider=docker.")
    program = shutil.which("bwrap", path=search_path)
    if not program:
        raise BadInput(
            "the local provider needs bubblewrap, and `bwrap` is not on PATH. Install it "
            "(`apt-get install bubblewrap`, or without root `conda install -c conda-forge bubblewrap`), "
            "or use --set sandbox.provider=docker."
        )
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False)
    return program, "--overlay-src" in usage.stdout + usage.stderr


def command_line(spec: SandboxSpec, image: Image, scratch: Scratch, folder: Path) -> list[str]:
    """Make the sandbox's folders, and return bubblewrap's part of the command."""
    program, has_overlay = find_bwrap(os.environ.get("PATH"))
    overlays, read_only = _layout(image, scratch)
    launcher, mounts = (_own_overlays if has_overlay else _outer_overlays)(overlays, folder)
    _write_own_files(folder, spec.network)
    memory = int((spec.options.memory_gb or 0) * (1 << 30))
    words = [*launcher, program, "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-net"]
    words += ["--hostname", "sandbox", "--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += ["--unshare-user", "--uid", "0", "--gid", "0"] if os.geteuid() else []
    words += [*mounts, "--proc", "/proc", "--dev", "/dev"]
    words += ["--size", str(memory), "--tmpfs", "/dev/shm"] if memory and has_overlay else []
    read_only |= {"/proc/sys": "/proc/sys", PIPES: str(folder / "pipes")}
    if spec.kits:
        spec.kits.mkdir(parents=True, exist_ok=True)
        read_only[KITS] = str(spec.kits)
    for target, source in read_only.items():
        words += ["--ro-bind", source, target]
    for name, value in image.env.items():
        words += ["--setenv", name, value]
    return words


def init_command(spec: SandboxSpec, image: Image, cgroup: Cgroup, limits: Mapping[Resource, int]) -> list[str]:
    """The command of process 1. Its rlimits stop what would be too fast for the watchdog."""
    rlimits = f"-f {max(1, limits[Resource.DISK] >> 10)}"
    # This one also counts memory that is only reserved, as by a JVM or a sanitizer, so it is not set by default.
    if spec.options.memory_gb and "memory" not in cgroup.folders:
        rlimits += f" -d {limits[Resource.MEMORY] >> 10}"
    if "pids" not in cgroup.folders and os.geteuid() and _counts_processes_by_namespace():
        rlimits += f" -u {limits[Resource.PROCESSES] + 1}"
    entries = " ".join(str(FIRST_FILE + index) for index in range(len(cgroup.entry_files)))
    return ["bash", "--norc", "-c", INIT, "init", image.workdir, entries, rlimits]


def _counts_processes_by_namespace() -> bool:
    """Before Linux 5.14, the rlimit on processes counts all those of the user."""
    return [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]


def _layout(image: Image, scratch: Scratch) -> tuple[list[Overlay], dict[str, str]]:
    """The overlays, and the host folders that are shown read-only."""
    own = [image.rootfs] if image.rootfs else []
    if image.complete:
        return [Overlay("/", own)], {}
    overlays, read_only = [Overlay("/", [scratch.system_layer(), *own])], {}
    for name, host in _host_folders().items():
        added = [root / name for root in own if (root / name).is_dir() and not (root / name).is_symlink()]
        if added or not _has_mounts_below(str(host)):
            overlays.append(Overlay(str(host), [host, *added]))
        else:  # an overlay would hide those mounts, and without root the kernel refuses it
            read_only[str(host)] = str(host)
    return overlays, read_only


@functools.cache
def _host_folders() -> dict[str, Path]:
    paths = {name: Path("/", name) for name in ("usr", *SYSTEM_FOLDERS)}
    return {name: path for name, path in paths.items() if path.is_dir() and not path.is_symlink()}


@functools.cache
def _has_mounts_below(folder: str) -> bool:
    return f" {folder}/".encode() in Path("/proc/self/mounts").read_bytes()


def _layer_folders(folder: Path, index: int) -> tuple[str, str]:
    upper, work = f"{folder}/upper{index}", f"{folder}/work{index}"
    os.mkdir(upper)
    os.chmod(upper, 0o755)
    os.mkdir(work)
    return upper, work


def _own_overlays(overlays: list[Overlay], folder: Path) -> tuple[list[str], list[str]]:
    mounts = []
    for index, overlay in enumerate(overlays):
        for lower in overlay.lowers:
            mounts += ["--overlay-src", str(lower)]
        mounts += ["--overlay", *_layer_folders(folder, index), overlay.target]
    return [], mounts


def _outer_overlays(overlays: list[Overlay], folder: Path) -> tuple[list[str], list[str]]:
    """For an older bubblewrap: mount them in a namespace around it. Links keep odd characters out of the options."""
    script, mounts = ['cd "$0"'], []
    for index, overlay in enumerate(overlays):
        _layer_folders(folder, index)
        (folder / f"merged{index}").mkdir()
        links = [f"lower{index}-{depth}" for depth in range(len(overlay.lowers))]
        for link, lower in zip(links, overlay.lowers, strict=True):
            (folder / link).symlink_to(lower)
        options = f"lowerdir={':'.join(reversed(links))},upperdir=upper{index},workdir=work{index},userxattr"
        script.append(f"mount -t overlay -o {options} overlay merged{index}")
        mounts += ["--bind", f"{folder}/merged{index}", overlay.target]
    unshare = [shutil.which("unshare") or "/usr/bin/unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    return [*unshare, "/bin/sh", "-c", " && ".join([*script, 'exec env -i "$@"']), str(folder)], mounts


def _write_own_files(folder: Path, network: bool) -> None:
    """Write the files that a container engine would add to an image."""
    for name in ("pipes", "upper0/tmp", "upper0/etc"):
        os.mkdir(f"{folder}/{name}")
    os.chmod(f"{folder}/upper0/tmp", 0o1777)
    for name, text in {"hosts": HOSTS, **({"resolv.conf": resolv_conf()} if network else {})}.items():
        with open(f"{folder}/upper0/etc/{name}", "wb") as file:
            file.write(text.encode())


def explain(message: str) -> str:
    """The fix for what bubblewrap said when it could not start."""
    if "overlay" in message:
        return (
            "The sandbox folder must be on a file system that can hold an overlay, such as ext4, xfs or tmpfs (not NFS "
            "or another overlay): set UNI_AGENT_SANDBOX_DIR. Without root, Linux 5.11 or later is needed."
        )
    if "execvp" in message:
        return "The image needs bash and coreutils, built for this machine's processor."
    return (
        "The kernel must allow user namespaces: `sysctl -w user.max_user_namespaces=15000`, and on Ubuntu "
        "`sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`. In a container, start it with --privileged. "
        "Or use --set sandbox.provider=docker."
    )
