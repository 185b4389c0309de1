"""Pulling, sharing and removing images, with a real registry on loopback."""

import asyncio
import contextlib
import hashlib
import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.providers.registry import registry
from tests.support.cluster import offline
from tests.support.parts import program
from tests.support.podman import Podman, podman
from tests.support.runs import Workspace, command_row
from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.executors.images import Prefetcher, holding
from uni_agent.sandbox import Sandbox, SandboxSpec, load_provider
from uni_agent.sandbox.image_cache import size_of

pytestmark = pytest.mark.slow
MB = 1 << 20
NAMES = "abcd"
BASE, OWN = 8 * MB, 4 * MB  # of random bytes, in the layer that all images share and in the one that each adds
REPOSITORY = {"repo/.git/HEAD": b"", "repo/file": b"tracked"}


def layer(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def small_system():
    """bash and a few programs of this machine, with their libraries."""
    programs = {f"usr/bin/{name}": shutil.which(name) for name in ("bash", "cat", "sleep", "nice")}
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs.values()], text=True))
    files = programs | {path[1:]: path for path in libraries}
    return {name: open(path, "rb").read() for name, path in files.items()}


def push(folder, layers, target):
    def blob(data, kind):
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs/sha256" / digest).write_bytes(data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    (folder / "blobs/sha256").mkdir(parents=True)
    blobs = [blob(data, "layer.v1.tar") for data in layers]
    config = {"os": "linux", "architecture": "amd64", "config": {"Env": ["PATH=/usr/bin:/bin"]}}
    config["created"] = when = "2025-01-01T00:00:00Z"
    config["rootfs"] = {"type": "layers", "diff_ids": [each["digest"] for each in blobs]}
    config["history"] = [{"created": when, "created_by": "COPY"}] * len(blobs)
    manifest = {"schemaVersion": 2, "config": blob(json.dumps(config).encode(), "config.v1+json"), "layers": blobs}
    index = {"schemaVersion": 2, "manifests": [blob(json.dumps(manifest).encode(), "manifest.v1+json")]}
    (folder / "index.json").write_text(json.dumps(index))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    subprocess.run([program("skopeo"), "copy", "-q", "--dest-tls-verify=false", f"oci:{folder}", target], check=True)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    base = layer({**small_system(), "base": random.Random(0).randbytes(BASE), "name": b"-", **REPOSITORY})
    with registry(folder / "storage") as host:
        for name in NAMES:
            own = layer({"own": random.Random(name).randbytes(OWN), "name": name.encode()})
            push(folder / name, [base, own], f"docker://{host}/{name}")
    return folder / "storage"


class Store:
    """One provider's images, and the registry that they come from."""

    def __init__(self, provider, host, folder, engine, monkeypatch):
        self.provider, self.host, self.folder, self.engine, self.monkeypatch = (
            provider,
            host,
            folder,
            engine,
            monkeypatch,
        )

    def spec(self, name):
        return SandboxSpec(self.provider, f"{self.host}/{name}")

    def path(self, name):
        return self.folder / f"{self.host}/{name}".replace(":", "_").replace("/", "_")

    async def use(self, *names):
        for name in names:
            async with Sandbox(self.spec(name)) as sandbox:
                assert (await sandbox.exec("cat /name")).text == name

    def present(self):
        if not self.engine:
            return "".join(name for name in NAMES if self.path(name).exists())
        return "".join(sorted(line[-1] for line in self.engine.run("images", "--format", "{{.Repository}}").split()))

    def prune(self, name):
        self.engine.run("rmi", f"{self.host}/{name}") if self.engine else shutil.rmtree(self.path(name))

    async def size(self):
        image = await load_provider(self.provider).cached_image(self.spec("a"))
        return size_of(image.cache.records().values())

    def set_budget(self, size):
        self.monkeypatch.setenv("UNI_AGENT_IMAGE_BUDGET_GB", str(size / (1 << 30)))


@pytest.fixture
def store(request, storage, tmp_path, monkeypatch):
    provider, engine = getattr(request, "param", "local"), None
    program("umoci")
    monkeypatch.delenv("UNI_AGENT_PULL_POLICY")
    with contextlib.ExitStack() as stack:
        if provider == "docker":
            podman()  # which checks what an engine needs
            engine = stack.enter_context(contextlib.closing(Podman([])))
            for name, value in engine.env.items():
                monkeypatch.setenv(name, value)
        host = stack.enter_context(registry(storage, engine.enter_network, 5000) if engine else registry(storage))
        yield Store(provider, host, tmp_path / "images", engine, monkeypatch)


on_both = pytest.mark.parametrize("store", ["local", "docker"], indirect=True)


@on_both
async def test_the_least_recently_used_image_goes_and_a_missing_one_comes_back(store):
    await store.use("a")
    one = await store.size()
    await store.use("b")
    two = await store.size()
    assert OWN <= two - one < 3 * OWN < one, "the shared layer counts once"
    store.set_budget(two + MB)
    await store.use("a", "c")
    assert store.present() == "ac"
    await store.use("b")
    assert store.present() == "bc"
    store.prune("b")
    await store.use("b")
    assert store.present() == "bc"


HOLDER = """
import asyncio, sys
from uni_agent.executors.images import holding
from uni_agent.sandbox import SandboxSpec
async def hold():
    async with holding([SandboxSpec(*sys.argv[1:])]):
        print("holding", flush=True)
        input()
asyncio.run(hold())
"""


@on_both
async def test_the_users_own_images_and_those_in_use_stay(store):
    if store.engine:
        store.engine.run("pull", f"{store.host}/a")
    await store.use("a", "b")
    if not store.engine:  # the user's copy of an image that we pulled
        shutil.rmtree(store.path("a"))
        shutil.copytree(store.path("b"), store.path("a"))
    store.set_budget(1)
    words = [sys.executable, "-c", HOLDER, store.provider, f"{store.host}/b"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"holding\n"
        async with holding([store.spec("c")]):  # as a rollout does between its two sandboxes
            await store.use("c", "d")
        assert store.present() == "abcd"
        other.kill()
    await Prefetcher().close()  # as at the end of a run
    assert store.present() == "a"


async def test_local_images_share_downloads_and_files(store):
    await store.use("a", "b")
    a, b = store.path("a"), store.path("b")
    assert (a / "rootfs/base").samefile(b / "rootfs/base")
    assert (a / "rootfs/repo/file").stat().st_nlink == 1
    on_disk = int(subprocess.check_output(["du", "-s", "-B1", store.folder]).split()[0])
    assert await store.size() == pytest.approx(on_disk, rel=0.01)
    async with Sandbox(store.spec("a")) as sandbox:
        assert (await sandbox.exec("echo changed >/base")).ok
    store.prune("a")
    assert (b / "rootfs/base").stat().st_size == BASE


async def test_a_layer_that_is_here_is_not_downloaded_again(store, storage, tmp_path):
    shutil.copytree(storage, tmp_path / "storage")
    with registry(tmp_path / "storage") as store.host:
        await store.use("a")
        max((tmp_path / "storage").rglob("data"), key=os.path.getsize).unlink()
        await store.use("b")
        store.prune("a"), store.prune("b")
        with pytest.raises(Fault):
            await store.use("c")


async def test_a_failed_pull_is_a_fault_and_removes_nothing(store, storage):
    await store.use("a")
    store.set_budget(1)
    with pytest.raises(Fault, match="Check its name") as absent:
        await store.use("absent")
    with registry(storage) as gone:
        pass
    with pytest.raises(Fault, match="connection refused") as down:
        await Sandbox(SandboxSpec("local", f"{gone}/b")).__aenter__()
    assert (absent.value.kind, down.value.kind) == (Kind.IMAGE_MISSING, Kind.SANDBOX_START)
    assert list(store.folder.iterdir()) == [store.path("a")]


def run_rows(store, tmp_path, names, *flags, env=None):
    rows = [
        command_row(f"{name}{index}", task={"sandbox": {"image": f"{store.host}/{name}"}}, solution=":", verify=":")
        for index, name in enumerate(names)
    ]
    for row in rows:
        row["extra_info"]["tools_kwargs"]["task"]["metadata"]["workdir"] = "/"
    space = Workspace(tmp_path, rows, {"name": "command", "agent": {"name": "oracle"}}, env)
    done = space.run("--concurrency", 1, *flags)
    assert done.outcomes == ["resolved"] * len(done.outcomes)
    return done


def test_a_run_pulls_each_image_once_though_only_one_fits(store, tmp_path):
    store.set_budget(1)
    done = run_rows(store, tmp_path, "abcabcab", "--n", 2)
    assert sorted(re.findall(r"/(\w): done in", done.err)) == ["a", "b", "c"]
    assert [rollout["instance_id"][0] for rollout in done.result["rollouts"][::2]] == list("abcabcab")
    assert store.present() == ""


def test_a_ray_worker_pulls_ahead_and_keeps_the_budget(store, storage, tmp_path):
    """One rollout runs at a time, and the pull of its image waits until that of the next has begun."""
    pulls, wrapper = tmp_path / "pulls", tmp_path / "bin/skopeo"
    wrapper.parent.mkdir()
    wrapper.write_text(f"""#!/bin/bash
    if [[ $* =~ docker://[^/]*/(.) ]]; then
      echo ${{BASH_REMATCH[1]}} >>{pulls}; timeout 100 bash -c 'until grep -q b {pulls}; do sleep 0.1; done' || exit
    fi
    exec {program("skopeo")} "$@" """)
    wrapper.chmod(0o755)
    store.set_budget(1)
    with offline() as network, registry(storage) as store.host:
        env = {**network.env, "PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
        run_rows(store, tmp_path, "aba", "--workers", 1, env=env)
    assert (sorted(pulls.read_text().split()), store.present()) == (["a", "b"], "")


async def test_images_are_pulled_ahead_only_while_they_fit(store):
    prefetcher = Prefetcher()
    prefetcher.expect([store.spec(name) for name in ("a", "absent", "b")])
    while store.present() != "ab":
        await asyncio.sleep(0.05)
    cache = (await load_provider("local").cached_image(store.spec("a"))).cache
    assert await cache.has_room()
    store.set_budget(await store.size())
    assert not await cache.has_room()
    await prefetcher.close()
    assert await cache.has_room()


async def test_the_pull_command_keeps_all_that_it_was_asked_for(store):
    await store.use("a", "b")
    store.set_budget(1)
    words = ["images", "pull", *(f"{store.host}/{name}" for name in "bcd"), "--no-tls-verify"]
    done = subprocess.run([sys.executable, "-m", "uni_agent", *words], capture_output=True, text=True)
    assert (done.returncode, store.present()) == (0, "bcd")
    assert "raise UNI_AGENT_IMAGE_BUDGET_GB" in done.stderr


@pytest.mark.parametrize("name", ["UNI_AGENT_IMAGE_BUDGET_GB", "UNI_AGENT_PULL_POLICY"])
def test_a_bad_setting_is_refused_before_the_run(name, monkeypatch):
    monkeypatch.setenv(name, "200GB")
    with pytest.raises(BadInput, match=f"{name} must be"):
        load_provider("local").validate(SandboxSpec("local", "team/a"))
