"""The real agent CLIs, and the Python that we bring, fetched once into the test cache by the product's own code.

    from tests.support.clis import cli_env

    env = cli_env("claude_code")     # {"XDG_CACHE_HOME": ...}: add it to the environment of a run

Run the CLIs only in sandboxes whose network is off, or under LOOPBACK_ONLY.
"""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor

from tests.support.parts import CACHE, missing
from uni_agent.errors import Fault
from uni_agent.sandbox import kits
from uni_agent.sandbox.packages import python_kit

CACHE_HOME = CACHE / "cache-home"
KITS = CACHE_HOME / "uni-agent/kits"


@functools.cache
def kit_folder(name):
    """The kit of an agent such as "codex", or of "python", on this machine."""
    if name == "python":
        kit = python_kit(kits.Platform())
    else:
        from uni_agent.agents.base import load_agent

        kit = load_agent(name).kit(kits.Platform())
    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may be in an event loop already
            return thread.submit(asyncio.run, kits.fetch(kit, KITS)).result()
    except Fault as fault:
        return missing(str(fault))


def cli_env(*names):
    """Variables under which a run finds these kits, and downloads nothing."""
    for name in names:
        kit_folder(name)
    return {"XDG_CACHE_HOME": str(CACHE_HOME)}
