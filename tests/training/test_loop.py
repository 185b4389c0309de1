"""The guide to training, as written for its toy model, and TRL's SFTTrainer on what it exports."""

import json
import subprocess

import pytest

from tests.docs.test_docs import blocks
from tests.support.parts import LOOPBACK_ONLY, ROOT
from tests.support.runs import Workspace
from tests.training.kit import report, trl_python

SFT = """
import sys
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

for builder, name in (("json", "messages.jsonl"), ("parquet", "messages.parquet"), ("parquet", "tokens.parquet")):
    rows = load_dataset(builder, data_files=name, split="train", cache_dir="cache")
    rows = rows.rename_column("loss_mask", "assistant_masks") if "tokens" in name else rows
    values = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    trainer = SFTTrainer("toy/model", SFTConfig("sft", logging_steps=1, **values), train_dataset=rows)
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] > 0
    assert "touch good" in trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])
"""


@pytest.mark.slow
def test_the_guide_runs_as_written_and_its_exports_train(tmp_path):
    (tmp_path / "train.py").write_text(blocks("train-a-model.md", "python")[0])
    (tmp_path / "sft.py").write_text(SFT)
    env = Workspace(tmp_path).env | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    env["PATH"] = f"{trl_python().parent}:{env['PATH']}"
    script = ['uni-agent() { python -m uni_agent "$@"; }', *blocks("train-a-model.md", "sh")]
    script += ["uni-agent export --run-id eight --format messages --outcome resolved --output messages.parquet"]
    script = "\n".join([*script, "python sft.py"])
    on_a_cpu = "--engine cpu --price-input 1 --price-output 4 --max-cost 5"
    script = script.replace("--engine vllm --engine-url http://localhost:8000", on_a_cpu)
    subprocess.run([*LOOPBACK_ONLY, "bash", "-ec", script], cwd=tmp_path, env=env, check=True)
    eight = report(tmp_path / "logs", "--run-id", "eight")
    assert eight["graded"] == 32 and 0 < eight["usage"]["cost"] < 5
    assert len((tmp_path / "messages.jsonl").read_text().splitlines()) == eight["counts"]["resolved"]
    steps = json.loads((tmp_path / "trained/checkpoint-6/trainer_state.json").read_text())["log_history"]
    assert len(steps) == 6 and steps[0]["grad_norm"] > 0
    assert (tmp_path / "trained/model.safetensors").exists()
