import pytest

from tests.support.parts import program, swe_images
from tests.swe_bench.kit import build_image
from uni_agent.tasks.patch.metadata import swebench_image


@pytest.fixture(scope="session")
def small_images(tmp_path_factory):
    program("bwrap")
    folder = tmp_path_factory.mktemp("images")
    build_image(folder / swebench_image("small").replace("/", "_"))
    return folder


@pytest.fixture
def small(small_images, monkeypatch):
    """The folder of images, which holds that of `small_row`."""
    monkeypatch.setenv("UNI_AGENT_IMAGES", str(small_images))
    return small_images


@pytest.fixture
def real(monkeypatch):
    """The file of the 16 real instances, whose images are in place."""
    monkeypatch.setenv("UNI_AGENT_IMAGES", str(swe_images() / "images"))
    return swe_images() / "instances.jsonl"
