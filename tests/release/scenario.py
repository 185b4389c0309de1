"""The image, rows and scripted model of the stored runs. Both the script that stores them and the tests use these."""

import json
import os
import subprocess
import sys
from pathlib import Path

from uni_agent.scripted import Turn

RELEASE = "68cf35f"
STORED = Path(__file__).with_name(RELEASE)
USER_SETTINGS = (
    *("BASE_URL", "MODEL", "API_KEY", "DATA_PATH", "GLOBAL_CONCURRENCY"),
    *("NUM_WORKERS", "TOOL_PARSER", "UNI_AGENT_LOG_DIR"),
)
CONFIG = "name: swe_bench\nagent: {name: react, max_steps: 5}\n"
FIX = "echo answer=42 >calc.sh"
COMMANDS = {"right": FIX, "wrong": "echo answer=43 >calc.sh", "steering": f"{FIX}; echo pass >conftest.py"}

# `python` and `pytest` are bash scripts, so that a rollout takes a fraction of a second.
IMAGE = r"""
bin=opt/miniconda3/envs/testbed/bin
mkdir -p $bin opt/miniconda3/bin testbed
echo "conda() { export PATH=/$bin:\$PATH; }" >opt/miniconda3/bin/activate
echo '#!/bin/bash' >$bin/python
printf '%s\n' '#!/bin/bash' '. ./calc.sh' '. $2 && echo PASSED $2 || { echo FAILED $2; exit 1; }' >$bin/pytest
chmod +x $bin/*
cd testbed
echo answer=41 >calc.sh
git init -qb main; git add -A; git -c user.name=a -c user.email=a@example.invalid commit -qm base; git tag base
"""


def build_image(folder):
    """Build one image for all tasks in `folder/images`, and return the path of its `pytest`."""
    root = folder / "images/calc/rootfs"
    root.mkdir(parents=True)
    subprocess.run(["bash", "-ec", IMAGE], cwd=root, env={"PATH": "/usr/bin:/bin", "HOME": str(folder)}, check=True)
    for name in COMMANDS:
        (folder / f"images/swebench_sweb.eval.x86_64.{name}").symlink_to("calc")
    return root / "opt/miniconda3/envs/testbed/bin/pytest"


def instance(name):
    return {
        "instance_id": name,
        "repo": "pallets/flask",
        "version": "2.3",
        "base_commit": "base",
        "problem_statement": f"Task {name}: the answer is off by one.",
        "patch": "diff --git a/calc.sh b/calc.sh\n--- a/calc.sh\n+++ b/calc.sh\n@@ -1 +1 @@\n-answer=41\n+answer=42\n",
        "test_patch": (
            "diff --git a/check.sh b/check.sh\nnew file mode 100644\n--- /dev/null\n+++ b/check.sh\n"
            "@@ -0,0 +1 @@\n+[ $answer = 42 ]\n"
        ),
        "FAIL_TO_PASS": json.dumps(["check.sh"]),
        "PASS_TO_PASS": "[]",
    }


def task_of(prompt):
    return next(name for name in COMMANDS if f"Task {name}:" in prompt)


def policy(request):
    """For ScriptedModel: run the task's command, then stop."""
    return Turn(content="Done.") if request.turn else Turn(shell=COMMANDS[task_of(request.prompt)])


def engine_script(prompt):
    """The same for ScriptedEngine."""
    from tests.support.qwen import call_text

    if prompt.count("<|im_start|>assistant") > 1:
        return "Done."
    return call_text("qwen3_coder", "shell", command=COMMANDS[task_of(prompt)])


class Shell:
    """Runs Python and `uni-agent` in a folder, as a user would. `code` is the folder that holds the package."""

    def __init__(self, folder, code):
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if name not in USER_SETTINGS}
        self.env |= {
            "PYTHONPATH": f"{code}{os.pathsep}{folder}",
            "UNI_AGENT_IMAGES": str(folder / "images"),
            "UNI_AGENT_SANDBOX_DIR": str(folder / "sandboxes"),
            "UNI_AGENT_LOG_DIR": "logs",
        }

    def start(self, *words):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([sys.executable, *map(str, words)], cwd=self.folder, env=self.env, text=True, **pipes)

    def python(self, *words, status=0):
        with self.start(*words) as process:
            try:
                out, err = process.communicate(timeout=600)
            finally:
                process.kill()
        assert process.returncode == status and "Traceback" not in err, out + err
        return out

    def uni_agent(self, *words, status=0):
        return self.python("-m", "uni_agent", *words, status=status)

    def read(self, name):
        return json.loads((self.folder / name).read_text())


def run_words(run_id, result_path):
    inputs = ["--data-path", "swe_bench_verified.parquet", "--task-config", "config.yaml"]
    return ["run", *inputs, "--log-dir", "logs", "--run-id", run_id, "--result-path", result_path]
