"""Runs on a real cluster of two nodes that share no disk and do not have our package."""

import asyncio
import contextlib
import json
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.after_a_run.kit import of_run, uni_agent
from tests.support.cluster import HEAD, SECOND, Cluster, Network, alive, descendants, kill, workers_below
from tests.support.parts import ROOT
from tests.support.podman import DEBIAN, podman
from tests.support.runs import SUBMIT, Workspace, command_row, processes_naming, wait_for
from uni_agent.scripted import ScriptedModel, Turn

pytestmark = pytest.mark.slow

KEY = "sk-" + "cluster-secret"
PLUGIN = """
import os
from uni_agent.agents.react import ReactAgent

if os.environ.get("NODE_NAME") and os.path.exists(os.environ.get("UNI_AGENT_POISON", "")):
    os._exit(1)

class Agent(ReactAgent):
    async def run(self, episode):
        episode.recorder.log("node", f"{os.environ['NODE_NAME']}, token of {len(os.getenv('MODAL_TOKEN_SECRET', ''))}")
        episode.recorder.save("patch.diff", bytes(range(256)) * 1024)
        return await super().run(episode)
"""
CONFIG = {"name": "command", "agent": {"name": "mine:Agent"}}


class Model:
    """Solves each task in two turns. The second waits while its task is in `held`."""

    def __init__(self):
        self.held, self.waiting, self.most, self.fault = set(), set(), 0, lambda task: None

    async def __call__(self, request):
        task = int(found[1]) if (found := re.search(r"Task t(\d+)", request.prompt)) else None
        fault = self.fault(task)
        if fault := await fault if asyncio.iscoroutine(fault) else fault:
            return fault
        if not request.turn:
            return Turn(shell="touch done")
        self.waiting.add(task)
        self.most = max(self.most, len(self.waiting))
        try:
            while task in self.held:
                await asyncio.sleep(0.02)
        finally:
            self.waiting.discard(task)
        return SUBMIT


@pytest.fixture(scope="module")
def nodes():
    with contextlib.closing(Network()) as network, contextlib.closing(Cluster(network)) as cluster:
        yield cluster


@pytest.fixture
def engine():
    return podman()


@pytest.fixture
def cluster(nodes):
    with nodes.network.entered():
        nodes.start()
        yield nodes


@pytest.fixture
def model(cluster):
    with ScriptedModel(Model(), host=HEAD) as server:
        yield server


@pytest.fixture
def space(cluster):
    """A driver on the head node, where our package is installed and the plugin is on PYTHONPATH."""
    folder = Path(tempfile.mkdtemp(dir=cluster.disk))
    (folder / "mine.py").write_text(PLUGIN)
    env = {**cluster.network.env, "RAY_ADDRESS": cluster.address, "PYTHONPATH": str(folder)}
    env |= {"API_KEY": KEY, "MODAL_TOKEN_SECRET": KEY}
    return Workspace(folder, [command_row(f"t{number}") for number in range(12)], CONFIG, env)


def hold(model, process, count):
    wait_for(lambda: len(model.policy.waiting) == count or process.poll() is not None, 300)
    assert process.poll() is None, process.communicate()


def node_of(folder):
    log = folder / "task.log"
    return log.exists() and (found := re.search(r"\[node\] (\w+)", log.read_text())) and found[1]


def sandboxes(cluster):
    below = descendants(cluster.head.pid) | descendants(cluster.second.pid)
    return [pid for pid, command in below.items() if "bwrap" in command]


def test_one_queue_feeds_all_nodes_and_the_files_come_home(cluster, space, model):
    model.policy.held = set(range(12))
    driver = space.start("--workers", 2, "--concurrency", 3, model=model)
    hold(model, driver, 3)
    assert not processes_naming(KEY)
    # The first two are on a worker each. All the rest must pass them through the one slot that is left.
    model.policy.held = {0, 1}
    wait_for(lambda: len(list(space.log_dir.glob("*/record.json"))) == 10)
    wait_for(lambda: {node_of(folder) for folder in space.log_dir.glob("*@t[01].0")} == {"head", "second"})
    model.policy.held = set()
    run = space.finish(driver)

    assert run.outcomes == ["resolved"] * 12 and model.policy.most == 3
    assert "Ray: 2 workers on 2 nodes" in run.err
    for index in range(12):
        log = (run.folder(index) / "task.log").read_text()
        assert f"token of {len(KEY)}" in log and log.count("[attempt]") == 1 and "[outcome] resolved" in log
        assert (run.folder(index) / "patch.diff").read_bytes() == bytes(range(256)) * 1024
        assert len(run.trajectory(index)["steps"]) == 3
    assert not list(cluster.second_disk.glob("*/logs")) + list(cluster.second_disk.glob("tmp/uni-agent-logs*"))
    kept = [*cluster.network.folder.glob("**/ray/session_2*/logs/*"), *space.log_dir.rglob("*")]
    assert not [path for path in kept if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_429_or_an_outage_on_one_worker_holds_back_the_others(space, model):
    script, asked = model.policy, {0: [], 1: []}

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.05)

    async def throttle_the_first(task):
        """Task 0 gets a 429 while task 1 waits for a reply, which then keeps it busy for part of the pause."""
        asked[task].append(time.monotonic())
        if len(asked[task]) > 1:
            return None
        if task == 0:
            await until(lambda: asked[1])
            return Turn(status=429, retry_after="5")
        await until(lambda: any("[retry]" in log.read_text() for log in space.log_dir.glob("*@t0.0/task.log")))
        return Turn(shell="sleep 3; touch done")

    script.fault, script.held = throttle_the_first, set(range(12))
    space.write(config={**CONFIG, "agent": {"name": "mine:Agent", "model": {"max_retries": 1}}})
    driver = space.start("--workers", 2, "--concurrency", 2, "--attempts", 1, model=model)
    hold(model, driver, 2)
    assert asked[1][1] >= asked[1][0] + 5

    script.fault, script.held = lambda task: Turn(status=503), set()
    assert any("the endpoint is down" in line for line in driver.stderr)
    script.fault = lambda task: None
    assert space.finish(driver).outcomes == ["resolved"] * 12


def test_sigterm_stops_the_sandboxes_on_every_node(cluster, space, model):
    model.policy.held = set(range(12))
    driver = space.start("--workers", 2, "--concurrency", 4, model=model)
    hold(model, driver, 4)
    running = sandboxes(cluster)
    driver.send_signal(signal.SIGTERM)
    run = space.finish(driver)

    assert run.status == 130 and run.result["counts"]["pending"] == 12
    assert running and not any(map(alive, running))
    assert ["[stopped]" in log.read_text() for log in space.log_dir.glob("*/task.log")] == [True] * 4
    wait_for(lambda: not cluster.workers())


def test_the_containers_of_a_killed_worker_or_driver_go_and_no_others(engine, cluster, space, model):
    space.env |= engine.env
    space.write(config={**CONFIG, "sandbox": {"provider": "docker", "image": DEBIAN}})
    model.policy.held = set(range(12))
    driver = space.start("--workers", 2, "--concurrency", 2, model=model)
    try:
        hold(model, driver, 2)
        before = set(engine.containers())
        kill(*workers_below(cluster.second.pid))
        wait_for(lambda: len((now := set(engine.containers())) - before) == 1 and len(now) == 2, 300)
        hold(model, driver, 2)
        assert len(before & set(engine.containers())) == 1
        assert len(list(space.log_dir.glob("*/attempts/*"))) == 1
    finally:
        driver.kill()
        driver.communicate()
    wait_for(lambda: not engine.containers() and not cluster.workers())
    wait_for(lambda: not list(cluster.second_disk.glob("tmp/uni-agent-*")))


def test_the_run_stops_when_no_worker_can_be_had(cluster, space, model):
    poison = cluster.network.folder / "poison"
    space.env["UNI_AGENT_POISON"] = str(poison)
    model.policy.held = set(range(12))
    driver = space.start("--workers", 1, "--concurrency", 2, model=model)
    hold(model, driver, 2)
    poison.touch()
    kill(*cluster.workers())
    run = space.finish(driver)
    assert run.status == 1 and run.result["counts"]["pending"] == 12
    assert "Stopped: no Ray worker is available" in run.err and "--run-id" in run.err


def test_what_a_node_lacks_is_bad_input(cluster, space, model):
    package = cluster.second_packages / "orjson"
    hidden = package.rename(package.with_name("hidden"))
    try:
        run = space.run("--workers", 2, model=model)
    finally:
        hidden.rename(package)
    assert run.status == 2 and f"on Ray node {SECOND}" in run.err and "pip install orjson" in run.err

    space.env["UNI_AGENT_SANDBOX_DIR"] = "/proc/nowhere"
    run = space.run("--workers", 1, model=model)
    assert run.status == 2 and re.search("on Ray node .*UNI_AGENT_SANDBOX_DIR", run.err)


def test_a_job_from_a_clone_outlives_a_node_and_can_be_stopped(cluster, space, model):
    clone = space.folder / "clone"
    for name in ("uni_agent", "examples"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    (clone / "mine.py").write_text(PLUGIN)

    def submit(name):
        how = ["--runtime-env", "examples/quickstart/inference/runtime_env.yaml", "--working-dir", "."]
        command = ["python3", "examples/inference/parallel_infer_api.py", *space.flags(model), "--concurrency", 4]
        return cluster.job("submit", "--submission-id", name, *how, "--", *command, "--run-id", name, cwd=clone)

    model.policy.held = set(range(12))
    job = submit("whole")
    hold(model, job, 4)
    wait_for(lambda: Counter(map(node_of, space.log_dir.glob("*@*"))) == {"head": 2, "second": 2})
    cluster.kill_second()
    model.policy.held = set()
    output = job.communicate(timeout=600)[0]
    assert job.returncode == 0 and "Traceback" not in output, output
    rollouts = json.loads(space.result.read_text())["rollouts"]
    assert Counter((each["outcome"], each["attempts"]) for each in rollouts) == {
        ("resolved", 1): 10,
        ("resolved", 2): 2,
    }
    lost = list(space.log_dir.glob("*/attempts/1"))
    assert [node_of(folder) for folder in lost] == ["second"] * 2
    assert all("[error worker_died]" in (folder / "task.log").read_text() for folder in lost)

    model.policy.held = set(range(12))
    job = submit("stopped")
    hold(model, job, 4)
    running, live = sandboxes(cluster), of_run(space, "stopped")
    stuck = wait_for(lambda: json.loads(uni_agent(space, "status", *live, "--json"))["running"])[0]["instance_id"]
    assert uni_agent(space, "stop", *live, "--instance-ids", stuck) == f"{stuck}: stopped\n"
    wait_for(lambda: 4 in model.policy.waiting)  # the next row has taken its place
    cluster.job("stop", "stopped").communicate(timeout=300)
    job.communicate(timeout=300)
    counts = json.loads(space.result.read_text())["counts"]
    assert (counts["error"], counts["pending"]) == (1, 11)
    assert running and not any(map(alive, running))
