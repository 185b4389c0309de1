"""Make the fixtures of these tests with the release's own code: `python -m tests.release.store`.

This needs the git history. The tests do not, since the fixtures are committed. The fixtures stand for files that
users hold, so never edit them to make a test pass.
"""

import asyncio
import json
import re
import shutil
import signal
import subprocess
import threading
from pathlib import Path

from tests.release import scenario
from tests.release.scenario import RELEASE, STORED, Shell, run_words
from tests.support.engine import ScriptedEngine
from tests.support.parts import ROOT
from tests.support.qwen import checkpoint
from uni_agent.scripted import ScriptedModel

WORK = Path("/tmp/uni-agent-release")  # runs record their data file's path, so it is a neutral one


def endpoint(model):
    return ["--base-url", model.base_url, "--model", "scripted"]


def store_interrupted(shell):
    """Ctrl-C comes when one rollout has its verdict, one has made a step, and one has not begun."""
    reached, stopped = threading.Event(), threading.Event()

    def policy(request):
        if scenario.task_of(request.prompt) == "wrong" and request.turn:
            reached.set()
            stopped.wait(120)
        return scenario.policy(request)

    with ScriptedModel(policy) as model:
        words = [*run_words("interrupted", "results/interrupted.json"), "--concurrency", 1, *endpoint(model)]
        process = shell.start("-m", "uni_agent", *words)
        assert reached.wait(60), process.communicate()
        process.send_signal(signal.SIGINT)
        process.communicate()
        stopped.set()
    assert process.returncode == 130


async def store_gateway(shell):
    (WORK / "checkpoint").symlink_to(checkpoint())
    async with ScriptedEngine(scenario.engine_script) as engine:
        flags = ["--limit", 1, "--model-path", "checkpoint", "--engine-url", engine.url]
        await asyncio.to_thread(shell.uni_agent, *run_words("gateway", "results/gateway.json"), *flags)


def store_runs(shell):
    pytest = scenario.build_image(WORK)
    (WORK / "config.yaml").write_text(scenario.CONFIG)
    (WORK / "source.jsonl").write_text("\n".join(json.dumps(scenario.instance(name)) for name in scenario.COMMANDS))
    shell.python("-m", "uni_agent.tasks.swe_bench.preprocess", "--dataset", "source.jsonl", "--local-save-dir", ".")
    store_interrupted(shell)
    asyncio.run(store_gateway(shell))
    with ScriptedModel(scenario.policy) as model:
        shell.uni_agent(*run_words("finished", "results/finished.json"), "--n", 2, *endpoint(model))
        pytest.unlink()  # so that the image cannot run the tests
        words = run_words("grading-failed", "results/grading-failed.json")
        shell.uni_agent(*words, "--limit", 1, *endpoint(model), status=1)


def store_reports(shell):
    for run_id in ("finished", "interrupted", "grading-failed", "gateway"):
        (WORK / f"reports/{run_id}.json").write_text(shell.uni_agent("report", "--run-id", run_id, "--json"))
    compared = shell.uni_agent("compare", "results/finished.json", "results/interrupted.json", "--json")
    (WORK / "reports/compare.json").write_text(compared)
    shell.uni_agent("report", "--run-id", "finished", "--predictions", "reports/predictions.jsonl")


def store_examples(code):
    """Each block is kept as text, out of the formatter's reach."""
    for page in [code / "README.md", *(code / "docs").glob("*.md")]:
        for language in ["python", "yaml"] if page.stem == "extending" else ["python"]:
            blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
            for number, block in enumerate(blocks, 1):
                (WORK / f"examples/{page.stem}-{language}-{number}.txt").write_text(block)


def main():
    WORK.mkdir()
    try:
        for name in ("code", "results", "reports", "examples"):
            (WORK / name).mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=WORK / "code", check=True)
        shell = Shell(WORK, WORK / "code")
        assert shell.python("-c", "import uni_agent; print(uni_agent.__file__)").startswith(str(WORK / "code"))
        store_runs(shell)
        store_reports(shell)
        store_examples(WORK / "code")
        shutil.rmtree(STORED, ignore_errors=True)
        unwanted = shutil.ignore_patterns("code", "images", "sandboxes", "checkpoint", "source.jsonl")
        shutil.copytree(WORK, STORED, ignore=unwanted)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
