"""CPU time and memory of `select` and `export` on a made-up run of 5,000 rows with n = 8."""

import hashlib
import json
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.reading import command
from tests.reading.journals import write_run
from tests.support.runs import command_row
from uni_agent.results import layout
from uni_agent.results.conversation import ConversationLog

ROWS, N, TOKENS = 5000, 8, 4000


def write(logs):
    """Each rollout has 16 kB of conversation and 4,000 tokens. The files are links to one, to spare the disk."""
    rng, data = random.Random(0), logs / "rows.jsonl"
    data.write_text("".join(json.dumps(command_row(f"t{at}", prompt="x" * 10_000)) + "\n" for at in range(ROWS)))
    manifest = {"config": {}, "data_file": str(data), "data_sha256": hashlib.sha256(data.read_bytes()).hexdigest()}
    write_run(logs, "r", {f"t{at}": rng.choices("RW", k=N) for at in range(ROWS)}, manifest=manifest)
    messages = [{"role": role, "content": rng.randbytes(400).hex()} for role in ("user", "assistant") * 10]
    ConversationLog(logs).replace(messages, [])
    trajectory = {"prompt_ids": [], "response_ids": rng.choices(range(150_000), k=TOKENS)}
    trajectory |= {"response_mask": [1] * TOKENS, "response_logprobs": [-rng.random() for _ in range(TOKENS)]}
    (logs / layout.TOKENS).write_text(json.dumps({"trajectories": [trajectory]}))
    for number in range(ROWS * N):
        (folder := logs / layout.log_id("r", f"t{number // N}", number % N)).mkdir()
        for name in (layout.CONVERSATION, layout.TOKENS):
            os.link(logs / name, folder / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder)
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
            pool.submit(write, logs).result()
        run = "--log-dir", logs, "--run-id", "r"
        command("select", "select", *run, "--min-rate", 0.25, "--output", logs / "kept.parquet")
        for form in ("messages", "tokens"):
            command(f"export {form}", "export", *run, "--format", form, "--output", logs / f"{form}.parquet")
