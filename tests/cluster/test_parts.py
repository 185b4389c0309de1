"""What can be shown without starting Ray."""

import json
import math
import subprocess
import sys
import venv

import pytest
import yaml

from tests.support.parts import ROOT
from tests.support.runs import Workspace
from uni_agent.errors import BadInput
from uni_agent.executors.ray import JOB_CONFIG, connect, mirror
from uni_agent.model import Endpoint, ModelPool
from uni_agent.results.atif import TrajectoryFile


@pytest.mark.slow
def test_no_workers_means_no_ray_even_in_a_job_with_placeholders(tmp_path):
    shipped = yaml.safe_load((ROOT / "examples/quickstart/inference/runtime_env.yaml").read_text())["env_vars"]
    assert sum(value.startswith("<") for value in shipped.values()) == 6
    config = {"name": "command", "agent": {"name": "oracle"}}
    space = Workspace(tmp_path, config=config, env={**shipped, JOB_CONFIG: "{}"})
    run = space.run("--workers", 0, command=[sys.executable, "-X", "importtime", "-m", "uni_agent", "run"])
    imported = {line.rpartition("|")[2].strip() for line in run.err.splitlines()}
    assert run.outcomes == ["resolved"] and "aiohttp" in imported and "ray" not in imported


def test_the_example_script_names_every_missing_dependency(tmp_path):
    venv.create(tmp_path, symlinks=True)
    command = [tmp_path / "bin/python", "-E", ROOT / "examples/inference/parallel_infer_api.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "`pip install aiohttp filelock orjson pyarrow pydantic pyyaml rich tenacity uvloop`" in done.stderr


@pytest.mark.parametrize(("address", "words"), [("127.0.0.1:0", "no Ray answers"), ("http://h:8265", "ray job submit")])
@pytest.mark.parametrize("variable", ["UNRELATED", "RAY_JOB_CONFIG_JSON_ENV_VAR"])  # a job can be given a wrong one too
def test_an_address_that_cannot_be_joined_is_bad_input(monkeypatch, address, words, variable):
    monkeypatch.setenv(variable, "{}")
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(BadInput, match=words):
        connect._address()


def test_workers_pass_on_what_they_met_and_nothing_echoes():
    endpoint, told, echoed = Endpoint("http://model/v1"), [], []
    first, second = ModelPool(600, told.append), ModelPool(600, echoed.append)
    first.gate(endpoint).throttle(1000)
    second.apply(*told)
    assert second.gate(endpoint).closed_for > 0 and not echoed


def test_a_mirror_adds_to_logs_and_replaces_other_files(tmp_path):
    (tmp_path / "task.log").write_text("graded before\n")
    remote = mirror.Mirror("one", "uni-agent-test.")
    (folder := remote.log_dir / "one").mkdir()
    for text, last in (("a longer first", False), ("second", False), ("end", True)):
        with (folder / "task.log").open("a") as log:
            log.write(text + "\n")
        (folder / "trajectory.json").write_text(text)
        mirror.apply(tmp_path, remote.changes(last=last))
    remote.remove()
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {"task.log": "graded before\na longer first\nsecond\nend\n", "trajectory.json": "end"}
    assert not remote.log_dir.exists()


def test_a_growing_trajectory_is_whole_at_the_driver_and_only_its_end_is_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "LIVE_RATE", math.inf)
    remote = mirror.Mirror("one", "uni-agent-test.")
    (remote.log_dir / "one").mkdir()
    trajectory = TrajectoryFile(remote.log_dir / "one/trajectory.json", "one")
    for step in range(1, 50):
        trajectory.add_step({"message": "x" * 1000})
        trajectory.flush({"extra": "y" * (step % 2 * 2000)})
        mirror.apply(tmp_path, changes := remote.changes())
        assert len(changes[0][2]) < 8000
        assert len(json.loads((tmp_path / "trajectory.json").read_text())["steps"]) == step
    trajectory.close()
    remote.remove()
