import json
import subprocess

from tests.support.parts import ROOT, UNI_AGENT


def uni_agent(space, *words, status=0, **more):
    """Run a command, and return what it printed."""
    command = [*UNI_AGENT, *map(str, words)]
    done = subprocess.run(command, env=space.env, cwd=ROOT, capture_output=True, text=True, timeout=600, **more)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def of_run(space, run_id="r"):
    return "--log-dir", space.log_dir, "--run-id", run_id


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
