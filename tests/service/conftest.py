import pytest

from tests.support.parts import program
from tests.support.runs import ENVIRONMENT


@pytest.fixture(autouse=True)
def sandboxes(tmp_path, monkeypatch):
    """The folder of this test's sandboxes. No variable of the user's reaches the service."""
    program("bwrap")
    for name in ENVIRONMENT.values():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UNI_AGENT_SANDBOX_DIR", str(tmp_path / "sandboxes"))
    monkeypatch.setenv("UNI_AGENT_LOG_DIR", str(tmp_path / "logs"))
    return tmp_path / "sandboxes"
