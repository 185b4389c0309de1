import os

import pytest

from tests.support import podman
from tests.support.parts import missing, program


@pytest.fixture(autouse=True)
def nothing_of_this_machine(monkeypatch, tmp_path):
    program("bwrap")
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-daemon")
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}/cache")
    monkeypatch.setenv("UNI_AGENT_IMAGES", f"{tmp_path}/images")
    monkeypatch.setenv("UNI_AGENT_SANDBOX_DIR", f"{tmp_path}/sandboxes")


@pytest.fixture(scope="module")
def engine():
    """An engine of our own, in which a Debian with Python stands in for the images that the samples name."""
    for name in ("docker", "podman", "crun"):
        program(name)
    if os.geteuid():
        missing("the tests' podman needs root")
    engine = podman.Podman([podman.debian_store()])
    try:
        context = engine.folder / "context"
        context.mkdir()
        (context / "Dockerfile").write_text(f"FROM {podman.DEBIAN}\nWORKDIR /\n")
        engine.run("build", "--tag", "docker.io/library/python:3.12", str(context))
        engine.run("tag", "docker.io/library/python:3.12", "docker.io/library/python:3.12-slim")
        yield engine
    finally:
        engine.close()


@pytest.fixture
def docker(engine, nothing_of_this_machine, monkeypatch):
    for name, value in engine.env.items():
        monkeypatch.setenv(name, value)
    return engine
