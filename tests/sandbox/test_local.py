"""What is particular to the local provider. The conformance suite has the rest."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.parts import ROOT, program
from tests.support.runs import Workspace, processes_naming
from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.sandbox.providers.local import bwrap


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    program("bwrap")
    folder = tmp_path / "odd, name: here"
    monkeypatch.setenv("UNI_AGENT_SANDBOX_DIR", str(folder))
    monkeypatch.setenv("UNI_AGENT_IMAGES", str(tmp_path / "images"))
    yield folder
    assert not list(folder.glob("*")) and not processes_naming(str(folder))


@pytest.fixture(params=["own overlay", "older bubblewrap"])
def either_bwrap(request, monkeypatch):
    if request.param == "older bubblewrap":
        monkeypatch.setattr(bwrap, "find_bwrap", lambda _: (shutil.which("bwrap"), False))


async def test_nothing_of_the_host_shows(tmp_path, monkeypatch, either_bwrap):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    with open(tmp_path / "inherited", "w") as leaked:
        os.set_inheritable(leaked.fileno(), True)
        async with Sandbox(SandboxSpec()) as sandbox:
            seen = (await sandbox.exec("cat /proc/[0-9]*/{environ,cmdline}; ls -l /proc/[0-9]*/fd/; hostname")).text
            assert "hunter2" not in seen and "pytest" not in seen and "inherited" not in seen
            for path in (tmp_path, ROOT, "/etc/shadow", "/sys/kernel"):
                assert not (await sandbox.exec(f"test -e {path}")).ok
            assert (await sandbox.exec("find /root /home /testbed /tmp -mindepth 1")).text == ""
            assert "CapEff:\t0000000000000000" in (await sandbox.exec("cat /proc/self/status")).text
            assert (await sandbox.exec("test -w /proc/sys/kernel/hostname || mount -t tmpfs x /tmp")).status != 0


async def test_writes_never_reach_the_image_or_another_sandbox(tmp_path, either_bwrap):
    rootfs = tmp_path / "images/some_image_v1/rootfs"
    (rootfs / "work").mkdir(parents=True)
    (rootfs / "usr/share").mkdir(parents=True)
    (rootfs / "usr/share/ours").write_text("laid over")
    (rootfs / "work/f").write_text("original")
    rootfs.with_name("image.json").write_text(json.dumps({"workdir": "/work", "env": {"FROM_IMAGE": 1}}))
    spec = SandboxSpec(image="some/image:v1")
    async with Sandbox(spec) as one, Sandbox(spec) as other:
        assert (await one.exec("echo $FROM_IMAGE changed >f; cat f /usr/share/ours")).text == "1 changed\nlaid over"
        assert (await other.exec("cat f")).text == "original"
    assert (rootfs / "work/f").read_text() == "original"


async def test_a_missing_image_names_its_folder():
    with pytest.raises(Fault, match="images/no_such") as caught:
        await Sandbox(SandboxSpec(image="no/such:latest")).__aenter__()
    assert caught.value.kind is Kind.IMAGE_MISSING


async def test_daemons_and_awkward_folders_are_gone_afterwards():
    async with Sandbox(SandboxSpec()) as sandbox:
        deep = "import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')"
        done = await sandbox.exec(f'setsid -f sleep 31337 >/dev/null 2>&1; python3 -c "{deep}" && chmod 0 d')
        assert done.ok
    assert not processes_naming("sleep\x0031337")


@pytest.mark.parametrize("ticks", range(0, 12, 2))
async def test_a_cancelled_start_leaves_nothing(ticks):
    async def use():
        async with Sandbox(SandboxSpec()) as sandbox:
            await sandbox.exec("sleep 999")

    task = asyncio.create_task(use())
    await asyncio.sleep(ticks / 500)
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.001)
    assert task.cancelled()


def test_it_never_falls_back_to_the_bare_host(tmp_path):
    space = Workspace(tmp_path, config={"name": "command", "agent": {"name": "oracle"}}, env={"PATH": str(tmp_path)})
    done = space.run()
    assert done.status == 2 and "apt-get install bubblewrap" in done.err
    refuser = tmp_path / "bwrap"  # as a kernel without user namespaces makes it
    refuser.write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace --overlay-src' >&2; exit 1")
    refuser.chmod(0o755)
    done = space.run()
    assert done.status == 2 and "cannot create an isolated sandbox" in done.err and "No permissions" in done.err


ROOTLESS = """
import asyncio, os, sys
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.sandbox.providers.local import bwrap, provider
from uni_agent.sandbox.shell import Shell
import concurrent.futures.thread
SandboxSpec()  # imports what it needs while Python can still read its own files
if sys.argv[1] == "older":
    bwrap.find_bwrap = lambda _: (sys.argv[2], False)
os.chdir("/"); os.setgroups([]); os.setgid(65534); os.setuid(65534)
async def main():
    async with Sandbox(SandboxSpec()) as sandbox:
        command = "mkdir -p a/b && chmod 0 a && echo $UID $PWD && grep CapEff /proc/self/status"
        print((await Shell(sandbox).run(command, timeout=60, limit=999)).output.decode(), end="")
asyncio.run(main())
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test here already runs without root")
@pytest.mark.parametrize("kind", ["own", "older"])
def test_without_root(kind):
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 65534, 65534)
        env = {**os.environ, "UNI_AGENT_SANDBOX_DIR": folder}
        said = subprocess.check_output([sys.executable, "-c", ROOTLESS, kind, program("bwrap")], env=env, text=True)
        assert said == "0 /testbed\nCapEff:\t0000000000000000\n" and not list(Path(folder).iterdir())


async def test_a_command_runs_once_though_the_bash_kept_for_it_is_dying():
    async with Sandbox(SandboxSpec()) as sandbox:
        kept = int((await sandbox.exec("echo $$", tidy=True)).output)
        killer = await sandbox.open_channel()
        await killer.send(f"kill -STOP {kept}; {killer.frame('')}; sleep 0.3; kill -KILL {kept}")
        assert await killer.acknowledges(60)
        done = await sandbox.exec("cat >>log; cat log", stdin=b"once")
    assert (done.status, done.output) == (0, b"once")


async def test_a_bash_that_was_made_to_hang_is_the_agents_doing_and_a_frozen_sandbox_is_a_fault(monkeypatch):
    async with Sandbox(SandboxSpec()) as sandbox:
        hang = "printf '#!/bin/sh\\nsleep 999\\n' >new; chmod +x new; mv new $(type -P bash)"
        assert (await sandbox.exec(hang)).ok
        monkeypatch.setattr("uni_agent.sandbox.sandbox.SPAWN_TIMEOUT", 5)
        with pytest.raises(Wrecked, match="did not answer"):
            await sandbox.exec("true")
        os.kill(sandbox.provider._init, signal.SIGSTOP)
        with pytest.raises(Fault, match="did not start a process"):
            await sandbox.exec("true")
