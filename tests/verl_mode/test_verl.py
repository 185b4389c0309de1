"""verl mode with the real verl, Ray and TransferQueue, where nothing but loopback can be reached."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

from tests.support.clis import cli_env
from tests.support.engine import assert_exact
from tests.support.parts import LOOPBACK_ONLY, ROOT, UNI_AGENT, swe_images
from tests.support.qwen import checkpoint, smol
from tests.support.runs import Workspace, command_row
from tests.verl_mode import scripted

pytestmark = pytest.mark.slow
RUN_VERL = (*LOOPBACK_ONLY, *UNI_AGENT, "run-verl")


@pytest.mark.timeout(1800)
def test_under_verl(tmp_path):
    """Starting verl takes most of a minute, so the tests of under_verl.py share one."""
    checkpoint(), smol()
    env = {name: value for name, value in Workspace(tmp_path).env.items() if not name.startswith("PYTEST_")}
    env |= cli_env("claude_code", "python") | {"UNI_AGENT_IMAGES": str(swe_images() / "images")}
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets lie in it
        env |= {scripted.FOLDER: str(tmp_path), "RAY_TMPDIR": short, "HF_HOME": str(tmp_path / "hub")}
        env |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0", "RAY_worker_niceness": "0"}
        env |= {"RAY_raylet_start_wait_time_s": "300", "RAY_agent_register_timeout_ms": "300000"}  # for a busy machine
        command = [*LOOPBACK_ONLY, sys.executable, "-m", "pytest", "tests/verl_mode/under_verl.py", "--durations=0"]
        command += ["-p", "no:cacheprovider", "--basetemp", tmp_path / "inner", "--timeout", "600"]
        assert subprocess.run([*command, *os.environ.get("UNDER_VERL", "").split()], env=env, cwd=ROOT).returncode == 0


def test_run_verl_starts_its_own_ray_and_its_run_is_one_like_any_other(tmp_path):
    rows = [command_row("a"), command_row("b", verify="false"), command_row("c", setup="false")]
    config = {"name": "command", "agent": {"model": {"top_p": 0.5}}}
    space = Workspace(tmp_path, rows, config, {scripted.FOLDER: str(tmp_path)})
    flags = ["--model-path", checkpoint(), "--engine", scripted.ENGINE, "--served-model-name", "q", "--run-id", "r"]
    run = space.run(*flags, command=RUN_VERL)
    assert (run.status, run.outcomes) == (1, ["resolved", "wrong_answer", "error"])
    assert (run.result["model_path"], run.result["served_model_name"]) == (str(checkpoint()), "q")
    (trajectory,) = json.loads((run.folder() / "tokens.json").read_text())["trajectories"]
    assert_exact(trajectory, records := scripted.records(tmp_path, "Task a."))
    assert records[0].params == {"top_p": 0.5}
    logs = [(run.folder(index) / "framework.log").read_text() for index in range(3)]
    assert ["[written]" in log for log in logs] == [True, True, False]
    report = subprocess.check_output([*UNI_AGENT, "report", "--log-dir", run.log_dir, "--run-id", "r"], text=True)
    assert "33.3%" in report and "33.3%" in run.out


def test_too_few_gpus_are_refused_before_verl_loads(tmp_path):
    run = Workspace(tmp_path).run("--model-path", "Qwen/Qwen3.6-35B-A3B", "--nnodes", 8, command=RUN_VERL)
    assert run.status == 2 and "needs 64 GPUs" in run.err and "Loading verl" not in run.err
