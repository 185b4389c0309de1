import pytest

from tests.support.parts import missing, program
from uni_agent.sandbox.providers.local.cgroups import CONTROLLERS, base_cgroup


@pytest.fixture
def cgroups():
    """The cgroup below which this process makes those of its sandboxes."""
    program("bwrap")
    base = base_cgroup()
    return base if base.folders.keys() == set(CONTROLLERS) else missing("this user may not create cgroups")


@pytest.fixture(params=["cgroups", "watchdog"])
def enforcement(request, monkeypatch):
    program("bwrap")
    if request.param == "cgroups":
        request.getfixturevalue("cgroups")
    else:
        monkeypatch.setenv("UNI_AGENT_CGROUPS", "off")
    return request.param
