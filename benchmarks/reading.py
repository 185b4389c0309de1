"""Time and memory of report, compare and the viewer on large made-up runs. From the repository's root:

python -m benchmarks.reading
"""

import contextlib
import json
import os
import random
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import orjson

from tests.reading.journals import put, write_run
from tests.support.parts import UNI_AGENT
from tests.viewer.kit import chromium, viewing, write_tokens
from uni_agent.results import layout
from uni_agent.viewer.logs import Logs
from uni_agent.viewer.search import search


def write_runs(logs):
    rng = random.Random(0)
    for name, rows, n in (("a", 5000, 8), ("b", 5000, 8), ("tokens", 1, 1)):
        tasks = {f"repo{at % 12}__task-{at}": rng.choices("RW", k=n) for at in range(rows)}
        write_run(logs, name, tasks, fields=lambda *_: {"signs": ["target_tests_fail"]})
    write_tokens(put(logs, "tokens", "repo0__task-0", "task.log", b"").parent, 100_000)
    # Each rollout of `a` has 100 kB of conversation. The files are links to one, to spare the disk.
    steps = [{"source": "agent", "message": rng.randbytes(1000).hex()} for _ in range(50)]
    (logs / layout.TRAJECTORY).write_text(json.dumps({"steps": steps}))
    for log_id in Logs(logs).log_ids("a"):
        (logs / log_id).mkdir()
        os.link(logs / layout.TRAJECTORY, logs / log_id / layout.TRAJECTORY)


def server(log_dir):
    logs = Logs(log_dir)
    journal, version, costs = layout.journal_path(log_dir, "a"), "", []
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.unlink()
    for added in (b"".join(lines[:-7]), *lines[-7:]):
        with open(journal, "ab") as file:
            file.write(added)
        began = time.process_time()
        answer = logs.run("a", version)
        version, size = answer["version"], len(orjson.dumps(answer))
        costs.append((time.process_time() - began, size))
    labels = "the server's first answer for 40,000 rollouts", "after one more has ended, the median of 7"
    for label, (seconds, size) in zip(labels, (costs[0], sorted(costs[1:])[3]), strict=True):
        print(f"{label}: {seconds:.2f} s of CPU, {size / 1000:,.0f} kB")
    began, searched = time.process_time(), 0
    while searched < 40_000:
        searched = search(log_dir, logs.log_ids("a"), "in no conversation", searched)["searched"]
    print(f"searching all their conversations: {time.process_time() - began:.1f} s of CPU")


def command(label, *words):
    process = subprocess.Popen([*UNI_AGENT, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{label}: {usage.ru_utime + usage.ru_stime:.2f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB")


@contextlib.contextmanager
def measured(label, page):
    """The CPU time of the page's main thread, which other work on the machine changes little."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    yield
    metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}
    session.detach()
    print(f"{label}: {metrics['TaskDuration']:.2f} s of the page's CPU")


def main(logs):
    with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
        pool.submit(write_runs, logs).result()
    command("report, 5,000 tasks with n = 8", "report", "--log-dir", logs, "--run-id", "a")
    command("compare, two of those", "compare", logs / "a.json", logs / "b.json")
    with viewing(logs) as url, chromium() as browser:
        page = browser.new_page()
        page.goto(url)
        with measured("opening a run of 40,000 rollouts", page):
            page.goto(f"{url}#/run/a")
            page.wait_for_selector(".rollouts tbody tr")
        with measured("searching them", page):
            page.fill(".rollouts input", "task-12 wrong")
            page.wait_for_selector(".pager a")
        with measured("opening 100,000 tokens", page):
            page.goto(f"{url}#/run/tokens/tokens@repo0__task-0.0?tab=tokens")
            page.wait_for_selector(".tokens .token")
    server(logs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
