"""A Ray that the run starts itself."""

import os
import signal

import pytest

from tests.support.cluster import alive, descendants, offline
from tests.support.parts import UNI_AGENT
from tests.support.runs import Workspace, command_row, wait_for

pytestmark = pytest.mark.slow


def test_ctrl_c_reaches_ray_too_and_the_run_still_ends_in_order(tmp_path):
    rows = [command_row(f"t{number}", solution="sleep 98765") for number in range(2)]
    with offline() as network:
        env = {**network.env, "NUM_WORKERS": "1"}
        space = Workspace(tmp_path, rows, {"name": "command", "agent": {"name": "oracle"}}, env)
        driver = space.start(command=["setsid", *UNI_AGENT, "run"])

        def sleepers():
            return sum(command == "sleep\x0098765\0" for command in descendants(driver.pid).values())

        try:
            wait_for(lambda: sleepers() == 2 or driver.poll() is not None, 600)
            below = descendants(driver.pid)
            os.killpg(driver.pid, signal.SIGINT)
        finally:
            run = space.finish(driver)

    assert run.status == 130 and run.result["counts"]["pending"] == 2 and "Ray: 1 worker on 1 node" in run.err
    assert ["[stopped]" in log.read_text() for log in space.log_dir.glob("*/task.log")] == [True] * 2
    assert not list(space.sandboxes.iterdir())
    wait_for(lambda: not any(map(alive, below)))
