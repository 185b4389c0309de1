"""verl's own trainer, on the CPU, through examples/training/verl_cpu.py. Each of the two runs shows several things."""

import json
import shutil
import subprocess
import sys
from statistics import fmean
from types import SimpleNamespace

import pytest

from tests.support.parts import LOOPBACK_ONLY, ROOT
from tests.support.runs import Workspace
from tests.training.kit import EXAMPLES, report, row, write_rows
from uni_agent.framework.settings import KEY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
SOMETIMES_FAILS = "test $((RANDOM % 4)) != 0"
VALIDATION = ["data.val_files=val.jsonl", "actor_rollout_ref.rollout.val_kwargs.n=8", "data.val_batch_size=1"]
MASKED, FAILED, LAST = 2, 4, 8  # steps of the synchronous run


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    subprocess.run([sys.executable, EXAMPLES / "tiny_policy.py", folder], check=True)
    return folder


def train(policy, folder, batches, validation, *overrides):
    shutil.copytree(policy, folder, dirs_exist_ok=True)
    write_rows(folder / "rows.jsonl", [each for batch in batches for each in batch])
    write_rows(folder / "val.jsonl", validation)
    entry = json.loads((folder / "task.json").read_text())
    (folder / "task.json").write_text(json.dumps([entry, entry | {"name": "tests.training.kit:OverBudget"}]))
    command = [*LOOPBACK_ONLY, sys.executable, EXAMPLES / "verl_cpu.py", folder, *VALIDATION, *overrides]
    command += ["data.shuffle=False", f"+{KEY}.run_id=r", f"trainer.total_training_steps={len(batches)}"]
    (folder / "space").mkdir()
    env = Workspace(folder / "space").env | {"PYTHONPATH": str(ROOT), "HF_HOME": str(folder / "hub")}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    log = (folder / "train.log").read_text()
    print(done.stdout, log[-6000:])
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    steps = {line["step"]: line["data"] for line in lines}
    return SimpleNamespace(status=done.returncode, out=done.stdout, log=log, steps=steps, logs=folder / "logs")


def batch(task=None, **metadata):
    return [row(f"touch-{number}", task, **metadata) for number in range(4)]


def column(run, name):
    return [step[name] for step in run.steps.values() if name in step]


@pytest.fixture(scope="module")
def sync(policy, tmp_path_factory):
    special = {
        MASKED: batch({"agent": {"max_steps": 1, "model": {"max_tokens_per_turn": 1}}}),
        FAILED: batch(setup="false"),
    }
    batches = [special.get(step, batch()) for step in range(1, LAST + 1)]
    validation = [row("right", verify="true"), row("wrong", verify="false"), row("broken", setup="false")]
    validation.append(row("shaky", verify="true", setup=SOMETIMES_FAILS))
    overrides = [f"+{KEY}.mask_unfinished_episode=True", f"+{KEY}.keep_steps=2", "trainer.test_freq=100"]
    return train(policy, tmp_path_factory.mktemp("sync"), batches, validation, *overrides)


def test_the_reward_rises_and_the_weights_reach_the_sampler(sync):
    assert sync.status == 0
    rewards = column(sync, "critic/score/mean")
    assert len(rewards) == LAST - 2 and fmean(rewards[-2:]) > max(0.8, rewards[0])
    assert max(column(sync, "training/rollout_probs_diff_max")) < 1e-4
    assert set(column(sync, "training/off_policy/trajectory_staleness_worst/max")) == {0}
    assert f"{LAST:4}  {rewards[-1]:6.2f}  ####" in sync.out


def test_a_batch_that_is_all_masked_or_all_errors_makes_no_update(sync):
    assert [number for number, step in sync.steps.items() if step["uni_agent/train/skipped_update"]] == [MASKED, FAILED]
    assert sync.steps[MASKED]["uni_agent/train/counts/wrong_answer"] == 32
    assert sync.steps[FAILED]["uni_agent/train/errors/setup_failed"] == 32
    assert "uni_agent/train/reward" not in sync.steps[FAILED] and "actor/grad_norm" not in sync.steps[FAILED]


def test_errors_stand_beside_the_validation_score_and_not_in_it(sync):
    last = sync.steps[LAST]
    assert {name: value for name, value in last.items() if "/acc/mean" in name} == {"val-core/touch/acc/mean@8": 2 / 3}
    assert 8 <= last["val-core/touch/errors/count"] == last["uni_agent/val/errors/setup_failed"]
    assert last["val-core/touch/errors/share"] == last["val-core/touch/errors/count"] / 32


def test_the_journal_agrees_with_verls_logger_and_only_the_last_steps_keep_their_files(sync):
    figures = report(sync.logs, "--run-id", "r")
    assert figures["state"] == "complete"
    *steps, validation = figures["by_step"]
    assert [step["step"] for step in steps] == list(sync.steps) and validation["name"] == f"val-step{LAST}"
    for step in steps:
        logged = sync.steps[step["step"]]
        assert step["no_variance"] == logged.get("uni_agent/train/no_variance")
        assert step["reward"] == logged.get("critic/score/mean", step["reward"]) == logged.get("uni_agent/train/reward")
    kept = {path.name.partition("@")[0] for path in sync.logs.iterdir() if path.is_dir()}
    assert kept == {f"train-step{LAST - 1}", f"train-step{LAST}", f"val-step{LAST}"}


@pytest.fixture(scope="module")
def colocate_async(policy, tmp_path_factory):
    batches = [batch(setup=SOMETIMES_FAILS)] * 7 + [batch({"name": "tests.training.kit:OverBudget"})] * 3
    overrides = ["trainer.v1.trainer_mode=colocate_async", "trainer.val_before_train=True"]
    return train(policy, tmp_path_factory.mktemp("async"), batches, [row("broken", setup="false")], *overrides)


def test_a_validation_in_which_every_rollout_fails_has_no_score(colocate_async):
    first = colocate_async.steps[0]
    assert (first["val-core/touch/errors/count"], first["val-core/touch/errors/share"]) == (8, 1)
    assert not [name for name in first if "/acc/" in name]


def test_the_reward_rises_in_the_asynchronous_mode_and_no_group_is_lost_to_a_siblings_error(colocate_async):
    rewards = column(colocate_async, "critic/score/mean")
    staleness = column(colocate_async, "training/off_policy/trajectory_staleness_worst/max")
    differences = column(colocate_async, "training/rollout_probs_diff_max")
    assert max(difference for difference, stale in zip(differences, staleness, strict=True) if not stale) < 1e-4
    assert fmean(rewards[-2:]) > max(0.8, rewards[0])
    assert sum(column(colocate_async, "uni_agent/train/errors/setup_failed")) > 0
    assert not column(colocate_async, "training/rollout_failure/evicted_samples")


def test_a_fault_that_halts_a_run_stops_training_with_its_cause(colocate_async):
    cause = "the account has reached its spend limit. Raise the spend limit"
    assert colocate_async.status == 1 and f"Training stopped: {cause}" in colocate_async.log
    assert set(column(colocate_async, "uni_agent/train/skipped_update")) == {0}
    figures = report(colocate_async.logs, "--run-id", "r")
    assert figures["state"] == "stopped" and cause in figures["stopped"]
