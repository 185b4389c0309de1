import asyncio
import base64
import hashlib
import os
import sys
import tarfile

import pytest

from tests.support.parts import cached, program
from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.sandbox import Sandbox, SandboxSpec, kits
from uni_agent.sandbox.packages import PYTHON, npm_kit, python_kit

FETCH = """
import asyncio, pathlib, sys
from uni_agent.sandbox import kits
async def build(folder):
    print("built")
    await asyncio.sleep(0.3)
    folder.mkdir()
async def main():
    await asyncio.gather(*(kits.fetch(kits.Kit("tool", build), pathlib.Path(sys.argv[1])) for _ in range(250)))
asyncio.run(main())
"""


async def make_tool(folder):
    folder.mkdir(mode=0o700)
    (folder / "real").write_text("#!/bin/sh\necho from the kit")
    (folder / "real").chmod(0o700)
    (folder / "link").symlink_to("real")


@pytest.mark.slow
async def test_500_rollouts_in_two_processes_make_one_download(tmp_path):
    processes = [await asyncio.create_subprocess_exec(sys.executable, "-c", FETCH, tmp_path, stdout=-1) for _ in "ab"]
    assert sorted([(await process.communicate())[0] for process in processes]) == [b"", b"built\n"]
    assert [process.returncode for process in processes] == [0, 0]


async def test_a_failed_download_leaves_nothing_and_is_shared_by_those_who_waited(tmp_path):
    tries = []

    async def build(folder):
        tries.append(folder.mkdir())
        raise Fault(Kind.KIT_MISSING, "no registry")

    results = await asyncio.gather(
        *(kits.fetch(kits.Kit("tool", build), tmp_path) for _ in range(9)), return_exceptions=True
    )
    assert (len(tries), {str(result) for result in results}) == (1, {"no registry"})
    assert os.listdir(tmp_path) == [".tool.lock"]
    assert (await kits.fetch(kits.Kit("tool", make_tool), tmp_path) / "real").exists()


@pytest.mark.parametrize("mounted", [True, False])
async def test_a_kit_is_mounted_or_uploaded_with_its_modes_and_links(tmp_path, monkeypatch, mounted):
    program("bwrap")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    async with Sandbox(kits.with_kits(SandboxSpec()) if mounted else SandboxSpec()) as sandbox:
        path = await kits.install(sandbox, kits.Kit("tool", make_tool))
        assert (await sandbox.exec(f"{path}/link; stat -c %a {path} {path}/real")).text == "from the kit\n755\n755\n"
        assert (await sandbox.exec(f"touch {path}/new")).ok != mounted


@pytest.mark.slow
async def test_an_npm_package_is_checked(tmp_path):
    program("npm")
    (tmp_path / "package").mkdir()
    (tmp_path / "package/package.json").write_text('{"name": "tool", "version": "1.0.0"}')
    with tarfile.open(archive := tmp_path / "tool.tgz", "w:gz") as tar:
        tar.add(tmp_path / "package", "package")
    with pytest.raises(Fault, match="wrong checksum"):
        await kits.fetch(npm_kit("tool", str(archive), "sha512-AAAA"), tmp_path)
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(archive.read_bytes()).digest()).decode()
    assert os.listdir(await kits.fetch(npm_kit("tool", str(archive), integrity), tmp_path)) == ["package.json"]


def test_a_cache_that_cannot_be_made_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(BadInput, match="Set XDG_CACHE_HOME"):
        kits.with_kits(SandboxSpec())


async def test_without_npm_the_error_has_the_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Fault, match=r"Install Node\.js, or set agent\.executable"):
        await kits.fetch(npm_kit("tool", "tool@1", ""), tmp_path)


@pytest.mark.slow
def test_python_is_fetched_from_conda_forge():
    kit = python_kit(kits.Platform())
    folder = cached(f"rattler-2-{kit.name}", lambda folder: asyncio.run(kits.fetch(kit, folder)))
    with os.popen(
        f"{folder / kit.name}/bin/python3 -c 'import ssl, platform; print(platform.python_version())'"
    ) as out:
        assert out.read().strip() == PYTHON
