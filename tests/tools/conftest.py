import pytest

from tests.support.parts import program
from uni_agent.agents.react import ReactConfig
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.tools import Toolbox


@pytest.fixture
async def sandbox():
    program("bwrap")
    async with Sandbox(SandboxSpec()) as sandbox:
        sandbox.workdir = "/testbed"
        yield sandbox


@pytest.fixture
async def tools(sandbox):
    async with Toolbox(ReactConfig(name="react").tools, sandbox, None) as tools:
        yield tools
