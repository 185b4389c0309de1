"""A process may hold several services, on one event loop or many, and a service may run for days."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

from tests.support.parts import program
from uni_agent.sandbox import Sandbox, SandboxSpec, sharing


async def slow(value):
    await asyncio.sleep(0)
    return value


def test_a_closed_loop_is_not_kept_alive():
    async def contend():
        assert await asyncio.gather(*(sharing.once("key", lambda n=n: slow(n)) for n in range(3))) == [0, 0, 0]
        return weakref.ref(asyncio.get_running_loop())

    loops = [asyncio.run(contend()) for _ in range(2)]
    gc.collect()
    assert [loop() for loop in loops] == [None, None]


async def test_only_recent_results_are_remembered(monkeypatch):
    monkeypatch.setattr(sharing, "MAX_RESULTS", 2)
    for key in "abac":
        await sharing.once(key, lambda: slow("old"))
    sharing.forget("c")
    assert [await sharing.once(key, lambda: slow("new")) for key in "acb"] == ["old", "new", "new"]


def test_loops_in_several_threads_start_sandboxes_of_one_run(tmp_path, monkeypatch):
    program("bwrap")
    monkeypatch.setenv("UNI_AGENT_SANDBOX_DIR", str(tmp_path))

    async def use():
        for _ in range(4):
            async with Sandbox(SandboxSpec()) as sandbox:
                assert (await sandbox.exec("echo $UID")).text == "0\n"

    with ThreadPoolExecutor(3) as threads:
        for running in [threads.submit(asyncio.run, use()) for _ in range(3)]:
            running.result()
    assert not list(tmp_path.iterdir())
