"""A real podman behind the real `docker` client, with images. Needs root, and podman, crun and mmdebstrap.

    from tests.support.podman import DEBIAN, django_instance, docker   # `docker` is a fixture

    async def test_it(docker):
        async with Sandbox(SandboxSpec("docker", DEBIAN)) as sandbox: ...

The engine lives in namespaces of its own: it reaches no network, and its containers end with the test process.
"""

import atexit
import contextlib
import functools
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.parts import CACHE, cached, fetch, missing, program, swe_images
from uni_agent.sandbox.providers.cgroups import own_cgroups

DEBIAN = "uni-agent-test/debian"  # bookworm with bash, python3, git, curl and procps; starts in /testbed
DJANGO_ID = "django__django-16595"
DJANGO = "swebench/sweb.eval.x86_64.django_1776_django-16595"

CONTAINERS_CONF = """
[containers]
cgroups = "{cgroups}"
netns = "none"
default_ulimits = ["nofile=20000:20000", "nproc=4096:4096"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "crun"
lock_type = "file"
tmp_dir = "{folder}/tmp"
[network]
network_config_dir = "{folder}/networks"
"""
STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "{store}"
runroot = "{folder}/run"
[storage.options]
additionalimagestores = {shared}
"""
# crun refuses hybrid cgroups, so the engine's own mount namespace leaves out the second kind. The script is process 1
# of its namespace, and ends when the test process lets go of its input.
SERVICE = """
umount /sys/fs/cgroup/unified; mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs tmpfs /run; ip link set lo up
podman system service --time 0 "unix://$0" </dev/null &
read -r _
"""
# Shows the engine the cgroups (v1) that it starts in as the roots of the only hierarchies, so it can touch no others.
CONTROLLERS = ("memory", "pids", "cpu", "cpuset", "devices", "freezer")
OWN_CGROUPS = f"""set -e; umount -l /sys/fs/cgroup; mount -t tmpfs tmpfs /sys/fs/cgroup
for name in {" ".join(CONTROLLERS)}; do
  mkdir /sys/fs/cgroup/$name; mount -t cgroup -o $name cgroup /sys/fs/cgroup/$name
done; set +e"""


def debian_tar():
    def build(folder):
        packages = "python3,git,curl,procps,mawk"
        skip = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "man", "locale")]
        hook = '--customize-hook=mkdir "$1/testbed"'
        fetch(program("mmdebstrap"), "--variant=essential", f"--include={packages}", *skip, hook, "bookworm",
              folder / "rootfs.tar")  # fmt: skip

    return cached("debian-rootfs-1", build) / "rootfs.tar"


def django_instance():
    """The SWE-bench row whose image is DJANGO."""
    rows = map(json.loads, (swe_images() / "instances.jsonl").read_text().splitlines())
    return next(row for row in rows if row["instance_id"] == DJANGO_ID)


def _configure(folder, store, shared=(), cgroups="disabled"):
    (folder / "containers.conf").write_text(CONTAINERS_CONF.format(folder=folder, cgroups=cgroups))
    shared = json.dumps([str(path) for path in shared])
    (folder / "storage.conf").write_text(STORAGE_CONF.format(folder=folder, store=store, shared=shared))
    (folder / "registries.conf").write_text('[[registry]]\nlocation = "127.0.0.1:5000"\ninsecure = true\n')
    return {
        "CONTAINERS_CONF": f"{folder}/containers.conf",
        "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf",
        "CONTAINERS_REGISTRIES_CONF": f"{folder}/registries.conf",
    }


def _import_image(folder, tar, name, settings):
    env = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", **settings.get("env", {})}
    changes = ["--change=WORKDIR /testbed", *(f"--change=ENV {key}={value}" for key, value in env.items())]
    fetch("unshare", "--mount", "--net", program("podman"), "import", *changes, tar, f"docker.io/{name}:latest",
          env={**os.environ, **_configure(folder, folder / "store")})  # fmt: skip


def debian_store():
    return cached("podman-debian-1", lambda folder: _import_image(folder, debian_tar(), DEBIAN, {})) / "store"


def django_store():
    source = swe_images() / "images/django"

    def build(folder):
        tar = shutil.copyfile(debian_tar(), folder / "rootfs.tar")
        fetch("tar", "--delete", "--file", tar, "./opt", "./testbed", "./root")
        fetch("tar", "--append", "--file", tar, "--directory", source / "rootfs", "./opt", "./testbed", "./root")
        _import_image(folder, tar, DJANGO, json.loads((source / "image.json").read_text()))
        tar.unlink()

    return cached(f"podman-django-1-{source.parents[1].name}", build) / "store"


class Podman:
    """One engine. `env` points the `docker` client at it, and `enter` runs a command in its namespaces."""

    def __init__(self, stores, cgroups=()):
        """With the folders of `cgroups`, which it starts in, it enforces limits."""
        self.folder = Path(tempfile.mkdtemp(prefix="podman-", dir=CACHE))
        self.socket = Path(tempfile.mkdtemp(prefix="podman-")) / "sock"
        self.settings = _configure(self.folder, self.folder / "store", stores, "enabled" if cgroups else "disabled")
        self.env = {"DOCKER_HOST": f"unix://{self.socket}", "DOCKER_CONFIG": f"{self.folder}/client"}
        self.env["DOCKER_BUILDKIT"] = "0"  # podman has no BuildKit
        (self.folder / "client").mkdir()
        (self.folder / "client/config.json").write_text("{}")
        unshare = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        if cgroups:
            join = "".join(f"echo 0 >{folder}/tasks; " for folder in cgroups)
            unshare = ["sh", "-ec", join + 'exec "$@"', "sh", *unshare, "--cgroup"]
        with open(self.folder / "log", "w") as log:
            self._service = subprocess.Popen(
                [*unshare, "bash", "-c", OWN_CGROUPS * bool(cgroups) + SERVICE, self.socket],
                env={**os.environ, **self.settings}, stdin=subprocess.PIPE, stdout=log, stderr=log,
                start_new_session=True, cwd=self.folder,  # where conmon notes an OOM kill
            )  # fmt: skip
        deadline = time.monotonic() + 60
        while not self.socket.exists():
            if self._service.poll() is not None or time.monotonic() > deadline:
                missing(f"podman does not start: {(self.folder / 'log').read_text()}")
            time.sleep(0.02)
        spaces = f"/proc/{self._service.pid}/ns"
        self.enter = ["nsenter", f"--mount={spaces}/mnt", f"--net={spaces}/net", f"--pid={spaces}/pid_for_children"]
        self.enter_network = ["nsenter", f"--net={spaces}/net"]

    def run(self, *words):
        """Run the `docker` client, and return what it printed."""
        done = subprocess.run(["docker", *words], env={**os.environ, **self.env}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def containers(self, label=None):
        """The ids of our containers, running or not; with `label`, of that run's only."""
        return self.run("ps", "-aq", "--filter", "label=uni-agent.run" + (f"={label}" if label else "")).split()

    def close(self):
        self._service.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._service.wait(30)
        subprocess.run(["rm", "-rf", self.folder, self.socket.parent], check=False)


@functools.cache
def podman(django=False):
    """This process's engine, started on first use. It has DEBIAN and, if asked, DJANGO."""
    for name in ("docker", "podman", "crun"):
        program(name)
    if os.geteuid():
        missing("the tests' podman needs root")
    engine = Podman([debian_store(), *([django_store()] if django else [])])
    atexit.register(engine.close)
    return engine


def _point_at(engine, monkeypatch):
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    for name, value in engine.env.items():
        monkeypatch.setenv(name, value)
    return engine


@pytest.fixture
def docker(monkeypatch):
    """The engine with DEBIAN, and the environment pointed at it."""
    return _point_at(podman(), monkeypatch)


@pytest.fixture
def docker_with_cgroups(monkeypatch):
    """An engine of its own that enforces limits, in new cgroups below this process's."""
    podman()  # which checks what an engine needs
    own = own_cgroups()
    if not all(name in own and os.access(own[name][0], os.W_OK) for name in CONTROLLERS):
        pytest.skip("this engine is set up for cgroups v1")
    folders = [Path(tempfile.mkdtemp(prefix="podman-", dir=own[name][0])) for name in CONTROLLERS]
    try:
        cpuset = folders[CONTROLLERS.index("cpuset")]
        for name in ("cpuset.cpus", "cpuset.mems"):  # a new one has none, and takes no process until it does
            (cpuset / name).write_text((cpuset.parent / name).read_text())
        with contextlib.closing(Podman([debian_store()], folders)) as engine:
            yield _point_at(engine, monkeypatch)
    finally:
        for folder in folders:
            for path, _, _ in os.walk(folder, topdown=False):
                os.rmdir(path)


@pytest.fixture
def docker_with_django(monkeypatch):
    """The engine with DEBIAN and DJANGO, and the environment pointed at it."""
    return _point_at(podman(django=True), monkeypatch)
