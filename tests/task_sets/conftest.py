import pytest

from tests.support.parts import task_set_images


@pytest.fixture
def images(monkeypatch):
    """Call it with a family, to put that family's images in place."""
    return lambda family: monkeypatch.setenv("UNI_AGENT_IMAGES", str(task_set_images(family) / "images"))
