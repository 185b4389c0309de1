"""A training run's journal, its report and its rule for stopping, with no trainer."""

import json
import tracemalloc

import pytest

import uni_agent
from tests.reading.journals import command, write_run
from tests.training.kit import group, row, training_run
from uni_agent.batch.training import TrainingStopped
from uni_agent.errors import BadInput, Fault, Kind


def by_step(capsys, log_dir):
    return json.loads(command(capsys, "report", "--log-dir", log_dir, "--run-id", "r", "--json").out)["by_step"]


def test_the_report_by_step_leaves_errors_out_of_its_means(tmp_path, capsys):
    run = training_run(tmp_path)
    for partition, step, letters in [("train", 1, "RWEE"), ("train", 2, "EEEE"), ("train", 1, "RRRE"), ("val", 1, "T")]:
        run.add_group(partition, step, group(tmp_path, partition, step, letters))
    assert run.take_figures("train")["errors/model_server"] == 7 and run.take_figures("train")["rollouts"] == 0
    first, validation, second = by_step(capsys, tmp_path)
    assert (first["reward"], first["no_variance"], first["errors"]) == (0.8, 0.5, {"model_server": 3})
    assert (first["stop_reasons"], first["trajectory_tokens"]) == ({"submitted": 5}, {"mean": 100.8, "max": 102})
    assert (validation["reward"], validation["no_variance"], second["reward"]) == (0, None, None)
    words = ["report", "--log-dir", tmp_path, "--run-id", "r"]
    lines = [" ".join(line.split()) for line in command(capsys, *words).out.splitlines()]
    assert lines[0] == "Training run r: running" and "train-step1 8 0.800 80.0% 50.0% 3.0 10 101 102 3" in lines
    one = command(capsys, *words, "--step", "train-step1").out
    assert "2 tasks, n = 4" in one and "3 like: HTTP 500" in one
    assert "has no step '7'" in command(capsys, *words, "--step", "7", status=2).err
    run.close()
    assert "complete" in command(capsys, "report", "--log-dir", tmp_path).out


def test_a_resumed_run_replaces_the_steps_that_it_repeats_and_removes_its_old_files_only(tmp_path, capsys):
    foreign = group(tmp_path, "train", 1, "R")[0]["log_id"]
    for steps, letters, keep_steps in [((1, 2, 3), "WW", None), ((3, 4), "RR", 2)]:
        run = training_run(tmp_path, keep_steps)
        for step in steps:
            run.add_group("train", step, group(tmp_path, "train", step, letters))
        run.close(KeyboardInterrupt())
        with open(tmp_path / "r.journal.jsonl", "a") as journal:
            journal.write('{"type":"gro')
    assert [(step["reward"], step["rollouts"]) for step in by_step(capsys, tmp_path)] == [(0, 2)] * 2 + [(1, 2)] * 2
    kept = {path.name.partition("@")[0] for path in tmp_path.glob("*@*") if path.name != foreign}
    assert kept == {"train-step3", "train-step4"} and (tmp_path / foreign).exists()


def test_the_id_of_a_live_run_or_of_an_evaluation_is_refused(tmp_path, capsys):
    run = training_run(tmp_path)
    with pytest.raises(BadInput, match="in use"):
        training_run(tmp_path)
    run.close()
    export = ["export", "--log-dir", tmp_path, "--run-id", "r", "--format", "tokens", "--output", tmp_path / "a.jsonl"]
    assert "is a training run" in command(capsys, *export, status=2).err
    with pytest.raises(BadInput, match="is a training run"):
        uni_agent.run([row("a")], {"name": "command", "agent": {"name": "nop"}}, log_dir=tmp_path, run_id="r")
    write_run(tmp_path / "other", "r", {"a": "R"})
    with pytest.raises(BadInput, match="not a training run"):
        training_run(tmp_path / "other")


def test_memory_does_not_grow_with_the_steps(tmp_path):
    run, records, sizes = training_run(tmp_path, keep_steps=2), group(tmp_path, "train", 1, "RWE"), []
    tracemalloc.start()
    for steps in (range(100), range(100, 1100)):
        for step in steps:
            run.add_group("train", step, json.loads(json.dumps(records)))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    run.close()
    assert sizes[1] - sizes[0] < 30_000


@pytest.mark.parametrize(("kind", "prompts"), [(Kind.SANDBOX_AUTH, 4), (Kind.IMAGE_MISSING, 12), (None, 12)])
def test_training_stops_once_prompts_have_long_given_nothing(kind, prompts):
    run, faults = training_run(""), [Fault(kind, "the fault")] if kind else []
    for usable in [False] * (prompts - 1) + [True] + [False] * (prompts - 1):
        run.note_prompt(usable, faults, "no token")
    run.check()
    run.note_prompt(False, faults, "no token")
    with pytest.raises(TrainingStopped, match=f"{prompts} prompts in a row.*{'the fault' if kind else 'no token'}"):
        run.check()
