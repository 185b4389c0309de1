"""The real `uni-agent view`, a real browser, and real runs for them to show."""

import contextlib
import json
import random
import re
import subprocess

from tests.support.parts import ROOT, UNI_AGENT, program
from tests.support.runs import SUBMIT, Workspace
from tests.swe_bench.kit import FIX, build_image, small_row
from uni_agent.scripted import ScriptedModel, Turn

MARKUP = "<script>window.broken=1</script><img src=x onerror=window.broken=1>"
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def viewing(log_dir):
    """The address of a viewer."""
    command = [*UNI_AGENT, "view", "--log-dir", str(log_dir), "--port", "0"]
    with subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def swe_row(instance_id):
    task = {"name": "swe_bench", "sandbox": {"image": "small"}, "metadata": small_row(instance_id=instance_id)}
    return {
        "prompt": [{"role": "user", "content": f"Task {instance_id}."}],
        "extra_info": {"tools_kwargs": {"task": task}},
    }


def two_real_runs(folder):
    """Runs `before` and `after` of swe_bench, in real sandboxes with a scripted model. Returns the log folder."""
    build_image(folder / "images/small")
    rows = [swe_row(name) for name in ("fixed", "wrong", "retried", "refused")]
    config = {"name": "swe_bench", "agent": {"model": {"max_retries": 0}}}
    space = Workspace(folder, rows, config, {"UNI_AGENT_IMAGES": str(folder / "images")})
    look = Turn(reasoning="First see the file.", content=f"Looking. {MARKUP}", shell=f"cat calc.sh; echo '{MARKUP}'")
    wrong = Turn(shell=f"echo answer=43 >calc.sh; echo '{MARKUP}' >'<b>.html'; head -c 9 /dev/zero >zeros")
    outage = [Turn(status=500, content="the model is restarting")]

    def policy(request):
        if not request.tools:  # after a 500, the runner asks whether the endpoint is up
            return Turn(content="Yes.")
        name = re.search(r"Task (\w+)", request.prompt)[1]
        if name == "refused" and request.turn:
            return Turn(status=403, content=f"not allowed {MARKUP}")
        if name == "retried" and request.turn and outage:
            return outage.pop()
        edit = wrong if name == "wrong" and "temperature" not in request.body else Turn(shell=FIX)
        return [look, edit, SUBMIT][request.turn]

    with ScriptedModel(policy) as model:
        assert space.run("--run-id", "before", model=model).outcomes == [
            "resolved",
            "wrong_answer",
            "resolved",
            "error",
        ]
        after = space.run("--run-id", "after", "--limit", 2, "--set", "agent.model.temperature=0.5", model=model)
        assert after.outcomes == ["resolved", "resolved"]
    return space.log_dir


def write_tokens(folder, count, texts=True):
    """A prompt of 40 tokens, and then turns of 100 sampled and 100 given ones. The first sampled token is MARKUP."""
    rng = random.Random(0)
    words = [MARKUP, " the", " answer", " is", " def", " return", "(", ")", ":", ".", " self", " value", " =", "\n"]
    mask = [1 - at // 100 % 2 for at in range(count)]
    trajectory = {
        "prompt_ids": [rng.randrange(1, len(words)) for _ in range(40)],
        "response_ids": [0, *(rng.randrange(1, len(words)) for _ in range(count - 1))],
        "response_mask": mask,
        "response_logprobs": [-5.0, *(-(rng.expovariate(1.8) ** 2) * each for each in mask[1:])],
    }
    (folder / "tokens.json").write_text(json.dumps({"trajectories": [{**trajectory, "prompt_ids": [1]}, trajectory]}))
    if texts:
        (folder / "token_texts.json").write_text(json.dumps({"format_version": 1, "texts": dict(enumerate(words))}))
