import os
import subprocess
import sys

import pytest

from tests.support.podman import DEBIAN
from uni_agent.sandbox import SandboxSpec, load_provider
from uni_agent.sandbox.conformance import CHECKS
from uni_agent.sandbox.providers.docker.provider import DockerConfig
from uni_agent.sandbox.providers.local.provider import LocalProvider

slow = pytest.mark.slow
SLOW_EVERYWHERE = ("file_of_100_mb", "large_output", "cleanup", "cleanup_of_one_worker", "shell_state")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] if n in SLOW_EVERYWHERE else []) for n in CHECKS])
async def test_local(name):
    await CHECKS[name](SandboxSpec("local"))


@slow
@pytest.mark.parametrize("name", CHECKS)
async def test_docker(name, docker):
    await CHECKS[name](SandboxSpec("docker", DEBIAN, options=DockerConfig(pull_policy="never")))
    assert not docker.containers()


@slow
@pytest.mark.parametrize("name", ["binary_files", "streams", "signals", "death_in_mid_command"])
async def test_podmans_own_program(name, docker, tmp_path):
    """With no socket to use, as over ssh, every process goes through a client program."""
    program = tmp_path / "podman"
    settings = " ".join(f"{key}={value}" for key, value in docker.settings.items())
    program.write_text(f'#!/bin/sh\n{settings} exec {" ".join(docker.enter)} podman "$@"\n')
    program.chmod(0o755)
    options = DockerConfig(pull_policy="never", docker_binary=str(program))
    await CHECKS[name](SandboxSpec("docker", DEBIAN, options=options))
    assert not docker.containers()


@slow
@pytest.mark.parametrize("name", CHECKS)
async def test_modal_on_a_fake(name, modal_cloud, docker):
    provider = "tests.providers.fake_modal:OnTheFake"
    await CHECKS[name](SandboxSpec(provider, DEBIAN, options=load_provider("modal").Config(creates_per_second=100)))
    assert not docker.containers()


@slow
@pytest.mark.parametrize("name", CHECKS)
async def test_vefaas_on_a_mock(name, vefaas):
    await CHECKS[name](SandboxSpec("vefaas", DEBIAN))
    assert not vefaas.sandboxes


class Lossy(LocalProvider):
    """A third party's provider with a flaw: it takes output for text."""

    async def spawn(self, script):
        return await super().spawn(f"{{ {script}; }} | stdbuf -o0 tr -d '\\r'")


@slow
def test_the_command_runs_a_third_partys_provider_and_finds_its_flaw():
    command = [sys.executable, "-m", "uni_agent.sandbox.conformance", "tests.providers.test_conformance:Lossy"]
    done = subprocess.run([*command, "--only", "isolation", "binary_files"], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "ok      isolation" in done.stdout
    assert "FAILED  binary_files: AssertionError: the bytes read back" in done.stdout


if cloud := os.environ.get("UNI_AGENT_TEST_CLOUD"):  # `modal` or `vefaas`, with its credentials. It costs money.

    @slow
    @pytest.mark.parametrize("name", CHECKS)
    async def test_the_real_cloud(name):
        spec = SandboxSpec(cloud, lifetime=900, label="conformance")
        await load_provider(cloud).preflight(spec)
        await CHECKS[name](spec)
