import os

import pytest

from tests.support.podman import docker, docker_with_cgroups, docker_with_django  # noqa: F401

CLOUD_SETTINGS = ("MODAL_", "VEFAAS_", "VOLCE", "SANDBOX_")


@pytest.fixture(autouse=True)
def nothing_of_this_machine(request, monkeypatch, tmp_path):
    """No test meets a daemon, an account or a sandbox that it did not set up."""
    if request.node.name.startswith("test_the_real_cloud"):
        return
    for name in list(os.environ):
        if name.startswith(CLOUD_SETTINGS) or name.lower() in ("http_proxy", "https_proxy", "docker_context"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-daemon")
    monkeypatch.setenv("MODAL_MAX_THROTTLE_WAIT", "")  # which the provider sets, so it must be restored
    monkeypatch.setenv("MODAL_CONFIG_PATH", f"{tmp_path}/no-modal.toml")
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}/cache")
    monkeypatch.setenv("UNI_AGENT_IMAGES", f"{tmp_path}/images")
    monkeypatch.setenv("UNI_AGENT_SANDBOX_DIR", f"{tmp_path}/sandboxes")


@pytest.fixture
def modal_cloud(docker, monkeypatch):  # noqa: F811
    from tests.providers import fake_modal

    return fake_modal.install(monkeypatch.setattr)


@pytest.fixture
async def vefaas_api(monkeypatch):
    """The control plane alone, which is enough until a sandbox is made."""
    from tests.providers.mock_vefaas import MockVefaas

    async with MockVefaas() as mock:
        for name, value in mock.env.items():
            monkeypatch.setenv(name, value)
        yield mock


@pytest.fixture
def vefaas(docker, vefaas_api):  # noqa: F811
    from tests.providers.mock_vefaas import swe_rex

    swe_rex()
    return vefaas_api
