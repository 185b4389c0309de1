"""The README's install and the page on Ray, run as they are typed."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.parts import BIN, LOOPBACK_ONLY, ROOT, program
from tests.support.runs import Workspace
from tests.support.wheel import wheel_env

pytestmark = pytest.mark.slow

URL = "git+https://<host>/<owner>/uni-agent.git"
# What the page on Ray expects to find. The model is scripted, and resolves the row.
BEFORE_RAY = """
uni-agent init configs
cp config.yaml configs/task_config_react.yaml
cp config.yaml examples/quickstart/inference/task_config_react.yaml
exec 3< <(uni-agent scripted-model --script script.yaml)
read -r BASE_URL <&3
export BASE_URL MODEL=scripted DATA_PATH=$PWD/rows.jsonl
"""
# A reader may skip the page's first command, so the token that it left is removed. Ray joins no node to a head at
# 127.0.0.1, so the loopback device gets a second address, which Ray finds by the default route.
BEFORE_THE_CLUSTER = """
rm ~/.ray/auth_token
unset RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER
export HEAD_IP=10.77.0.1
ip address add $HEAD_IP/32 dev lo
ip route add default dev lo src $HEAD_IP
"""


def commands(page):
    return re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_script(script, space, before=()):
    """The output goes to a file, since Ray's daemons would hold a pipe open."""
    space.env.pop("PYTHONPATH", None)
    space.env["UNI_AGENT_LOG_DIR"] = str(space.log_dir)
    with open(space.folder / "output", "w+") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        words = [*before, "bash", "-exc", script]
        done = subprocess.run(words, cwd=space.folder, env=space.env, timeout=600, **streams)
    output = (space.folder / "output").read_text()
    assert done.returncode == 0, output
    return output


def test_pip_installs_from_a_git_url(tmp_path):
    """This installs the checkout's last commit."""
    program("git")
    script = commands("README.md")[0]
    assert URL in script and URL in commands("docs/quickstart.md")[0]
    space = Workspace(tmp_path)
    space.env["PATH"] = f"{BIN}:{space.env['PATH']}"  # for a python3 that is new enough
    output = run_script(script.replace(URL, f"git+{ROOT.as_uri()}"), space)
    assert "66.7%" in output
    assert (tmp_path / ".venv/bin/uni-agent").exists() and (tmp_path / "configs/task_config_react.yaml").exists()


def test_the_page_on_ray(tmp_path):
    space = Workspace(tmp_path)
    (tmp_path / "script.yaml").write_text("conversations: [{match: Task, turns: [{shell: touch done}]}]")
    for name in ("uni_agent", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    private, head, other_node, *jobs = commands("docs/ray.md")
    # The other node gets a disk of its own. On a shared one, it would replace the folder that the job runs in.
    other_node = shlex.join(["unshare", "--mount", "sh", "-ec", f'mount -t tmpfs ray "$TMPDIR/ray"; {other_node}'])
    script = "\n".join([BEFORE_RAY, private, BEFORE_THE_CLUSTER, head, other_node, *jobs])
    # Ray's daemons end with this process namespace.
    isolated = [*LOOPBACK_ONLY, program("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # for the paths of Ray's sockets; it also holds HOME
        space.env = {name: value for name, value in space.env.items() if not name.startswith("RAY_")}
        space.env |= {"PATH": f"{wheel_env()}:{space.env['PATH']}", "TMPDIR": short}
        output = run_script(script, space, isolated)
    assert "Generating new authentication token" in output and output.count("100.0%  (") == 3
    for name in ("cluster.json", "clone.json"):
        assert json.loads(Path(tmp_path, name).read_text())["scores"] == [1]
