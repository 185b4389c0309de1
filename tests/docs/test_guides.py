"""The guides' commands run as they are written, in an empty folder, with a scripted model or engine.

tests/training/test_loop.py runs the guide to training. tests/install/test_as_typed.py runs the install and Ray.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import urllib.request

import pytest

from tests.docs.test_docs import blocks
from tests.support.parts import BIN, UNI_AGENT
from tests.support.qwen import call_text, checkpoint
from tests.support.runs import SUBMIT, Workspace, replay
from tests.swe_bench.kit import FIX, build_image, small_row
from tests.training.kit import report
from uni_agent.scripted import ScriptedModel
from uni_agent.tasks.patch.metadata import swebench_image

pytestmark = pytest.mark.slow


def changed(script, changes):
    for old, new in changes.items():
        assert old in script
        script = script.replace(old, str(new))
    return script


def run(script, folder):
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "UNI_AGENT_IMAGES": str(folder / "images")}
    env = Workspace(folder, env=env | {"UNI_AGENT_LOG_DIR": str(folder / "default-logs")}).env
    with open(folder / "output", "w+") as log:  # a server in the background would hold a pipe open
        script = f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, timeout=600, **streams)
    output = (folder / "output").read_text()
    assert done.returncode == 0, output
    return output


@pytest.fixture
def first_steps(tmp_path):
    """Steps 2 and 3 of the first guide, with one small instance in place of the published set, in a `local` sandbox."""
    build_image(tmp_path / "images" / swebench_image("small").replace("/", "_"))
    (tmp_path / "source.jsonl").write_text(json.dumps(small_row()))
    changes = {".preprocess": ".preprocess --dataset source.jsonl", "provider: docker": "provider: local"}
    return changed("".join(blocks("quickstart.md", "sh")[1:3]), changes)


def test_get_a_score_and_after_a_run(tmp_path, first_steps):
    rows = [small_row(instance_id=f"small-{number}", image=swebench_image("small")) for number in range(5)]
    (tmp_path / "source.jsonl").write_text("\n".join(map(json.dumps, rows)))
    script, view = "".join(blocks("quickstart.md", "sh")[3:]).split("uni-agent view")
    smaller = {"astropy__astropy-12907": "small-0", "--limit 4 --n 8": "--limit 1 --n 2"}
    script += changed("".join(blocks("after-a-run.md", "sh")), smaller)
    with ScriptedModel(replay(FIX, SUBMIT)) as model:
        output = run(first_steps + changed(script, {"http://localhost:8000/v1": model.base_url}), tmp_path)
    assert "FAILED" not in output and output.count("100.0%  (") == 5 and "resumed, 1 of 5 rollouts left" in output
    result = json.loads((tmp_path / "first.json").read_text())
    assert result["resolve_rate"] == 1 and result["manifest"]
    assert (tmp_path / "predictions.jsonl").read_text().count("+answer=42") == 5
    assert "1 above --max-rate" in output and "Author:" in output
    assert len((tmp_path / "resolved.jsonl").read_text().splitlines()) == 2

    command = [*UNI_AGENT, "view", *shlex.split(view), "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = next(found[0] for line in viewer.stdout if (found := re.search(r"http://\S+", line)))
            with urllib.request.build_opener(urllib.request.HTTPCookieProcessor).open(url) as page:
                assert page.headers.get_content_type() == "text/html"
        finally:
            viewer.terminate()


def test_bring_your_own_tasks(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    changes = {"8123": port, "sleep 3": f"until : </dev/tcp/127.0.0.1/{port}; do sleep 0.1; done 2>/dev/null"}
    output = run(changed("".join(blocks("own-tasks.md", "sh")), changes), tmp_path)
    assert "helo" in output.splitlines()
    rates = [report(tmp_path / "logs", "--run-id", name)["resolve_rate"] for name in ("oracle", "nop", "scripted")]
    assert rates == [1, 0, 1]


def test_the_scripted_model_in_python():
    assert subprocess.check_output([sys.executable, "-c", *blocks("tasks.md", "python")]).startswith(b"http://")


def test_use_your_own_model_server(tmp_path, first_steps):
    replies = [call_text("qwen3_coder", "shell", command=FIX.strip()), call_text("qwen3_coder", "submit")]
    (tmp_path / "replies.json").write_text(json.dumps(replies))
    command = [sys.executable, "-m", "tests.support.engine", "--model-path", checkpoint()]
    command += ["--replies", tmp_path / "replies.json"]
    with ScriptedModel(replay(FIX, SUBMIT)) as model, subprocess.Popen(command, stdout=subprocess.PIPE) as engine:
        try:
            changes = {
                "http://localhost:8000/v1": model.base_url,
                "http://localhost:8000": engine.stdout.readline().decode().strip(),
                "https://ark.cn-beijing.volces.com": model.base_url.removesuffix("/v1"),
                "Qwen/Qwen3-Coder-30B-A3B-Instruct": checkpoint(),
            }
            run(first_steps + changed("".join(blocks("recipes.md", "sh")), changes), tmp_path)
        finally:
            engine.terminate()
    for name in ("served.json", "hosted.json"):
        assert json.loads((tmp_path / name).read_text())["resolve_rate"] == 1
    assert report(tmp_path / "logs", "--run-id", "exact")["resolve_rate"] == 1
    [tokens] = tmp_path.glob("logs/exact@*/tokens.json")
    assert set(json.loads(tokens.read_text())["trajectories"][-1]["response_mask"]) == {0, 1}
