"""`select`, `export`, and the report's groups of failures."""

import hashlib
import itertools
import json
import shutil
from collections import Counter

import pyarrow.parquet
import pytest

from tests.after_a_run.kit import of_run, read_lines, uni_agent
from tests.reading.journals import command, write_run
from tests.support.parts import ROOT
from tests.support.runs import SUBMIT, Workspace, command_row, replay
from uni_agent.results.failures import LoopWatch
from uni_agent.scripted import ScriptedModel

pytestmark = pytest.mark.slow

RELEASED = ROOT / "tests/release/68cf35f/logs"
ROWS = [
    command_row("always"),
    command_row("sometimes", prompt="Task sometimes. Größe"),
    command_row("never", verify="echo 0.25 >$REWARD_FILE; false"),
    command_row("broken", setup="false"),
]


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    """`sometimes` is resolved in one of four rollouts in the run r, and in all four in the run easy."""
    space, started = Workspace(tmp_path_factory.mktemp("runs"), ROWS), Counter()

    def policy(request):
        started[request.prompt] += request.turn == 0
        if "sometimes" in request.prompt and started[request.prompt] in (2, 3, 4):
            return replay(*["echo again"] * 4, SUBMIT)(request)
        return replay("touch done", SUBMIT)(request)

    with ScriptedModel(policy) as model:
        for name in ("r", "easy"):
            space.run("--n", 4, "--concurrency", 1, "--run-id", name, model=model)
    return space


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", [0, 1, 2]),
        ("--min-rate 0.25 --max-rate 0.75", [1]),
        ("--min-rate 1", [0]),
        ("--max-rate 0", [2]),
        ("--run-id easy --min-rate 0.625 --max-rate 0.625", [1]),
        ("--min-rate 0.5 --max-rate 0.6", []),
    ],
)
def test_select_keeps_rows_unchanged_by_their_rate(space, tmp_path, flags, kept):
    said = uni_agent(space, "select", *of_run(space), *flags.split(), "--output", tmp_path / "kept.jsonl")
    assert read_lines(tmp_path / "kept.jsonl") == [ROWS[at] for at in kept] and "1 with no verdict" in said


def test_a_selection_in_parquet_runs_and_can_be_selected_again(space, tmp_path):
    first, second = tmp_path / "first.parquet", tmp_path / "second.parquet"
    uni_agent(space, "select", *of_run(space), "--output", first)
    again = space.run("--data-path", first, "--set", "agent.name=oracle", "--run-id", "oracle")
    assert again.outcomes == ["resolved", "resolved", "wrong_answer"]
    export = ["export", *of_run(space, "oracle"), "--format", "messages", "--output", second]
    assert "3 have no reply of a model" in uni_agent(space, *export, status=2)
    moved = first.rename(tmp_path / "moved.parquet")
    flags = ["select", *of_run(space, "oracle"), "--min-rate", 1, "--output", second]
    assert "--data-path" in uni_agent(space, *flags, status=2)
    uni_agent(space, *flags, "--data-path", moved)
    assert pyarrow.parquet.read_table(second).equals(pyarrow.parquet.read_table(moved)[:2])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--output x.csv", ".parquet or .jsonl"),
        ("--output x.jsonl --min-rate 50", "from 0 to 1"),
        ("--output {}", "data file"),
    ],
)
def test_select_refuses_bad_flags(space, flags, said):
    assert said in uni_agent(space, "select", *of_run(space), *flags.format(space.data).split(), status=2)


def test_select_names_pending_rollouts_and_never_pools_rows_that_it_cannot_match(tmp_path, capsys):
    def stored(name, rows, tasks):
        (path := tmp_path / f"{name}-rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        write_run(tmp_path, name, tasks, manifest={"data_file": str(path), "data_sha256": digest, "config": {}})

    twins = [command_row("a"), command_row("a", prompt="Another task.")]
    stored("both", twins, {"a": "WW", "a#2": "R."})
    stored("again", twins, {"a": "WW", "a#2": "RR"})
    stored("second", twins[1:], {"a": "RR"})
    flags = ["select", "--log-dir", tmp_path, "--min-rate", 0.5, "--output", tmp_path / "out.jsonl", "--run-id"]
    assert "1 rollouts are still pending" in command(capsys, *flags, "both", "again").out
    assert read_lines(tmp_path / "out.jsonl") == twins[1:] and "Note:" not in command(capsys, *flags, "again").out
    assert "several rows with the id 'a'" in command(capsys, *flags, "second", "both", status=2).err


def test_export_writes_the_conversations_with_a_verdict(space, tmp_path):
    flags = ["export", *of_run(space), "--format", "messages", "--output"]
    said = uni_agent(space, *flags, tmp_path / "all.jsonl")
    assert len(read_lines(tmp_path / "all.jsonl")) == 12 and "4 rollouts have no verdict" in said
    uni_agent(space, *flags, tmp_path / "good.parquet", "--outcome", "resolved")
    good = pyarrow.parquet.read_table(tmp_path / "good.parquet").to_pylist()
    assert [each["instance_id"] for each in good] == ["always"] * 4 + ["sometimes"]
    assert [message["role"] for message in good[0]["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert json.loads(good[0]["tools"]) == read_lines(tmp_path / "all.jsonl")[0]["tools"] != []
    assert "the run's data file" in uni_agent(space, *flags, space.data, status=2)
    flags[-2] = "tokens"
    assert "only a run through gateways" in uni_agent(space, *flags, tmp_path / "none.jsonl", status=2)
    assert not (tmp_path / "none.jsonl").exists()


def test_export_leaves_shortcuts_out_unless_asked(space, tmp_path):
    logs = shutil.copytree(space.log_dir, tmp_path / "logs")
    journal = logs / "r.journal.jsonl"
    journal.write_text(journal.read_text().replace('"flags":[]', '"flags":["reward_planted"]', 1))
    flags = ["export", "--log-dir", logs, "--run-id", "r", "--format", "messages", "--output", tmp_path / "out.jsonl"]
    assert "Wrote 11" in uni_agent(space, *flags) and "Wrote 12" in uni_agent(space, *flags, "--include-flagged")


def test_a_run_of_the_first_release_exports_what_it_has(space, tmp_path):
    flags = ["export", "--log-dir", RELEASED, "--run-id", "gateway", "--output", output := tmp_path / "out.jsonl"]
    assert "lack the tool schemas" in uni_agent(space, *flags, "--format", "messages")
    call, result = next(
        pair for pair in itertools.pairwise(read_lines(output)[0]["messages"]) if pair[1]["role"] == "tool"
    )
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]
    uni_agent(space, *flags, "--format", "tokens")
    line, (stored,) = (
        read_lines(output)[0],
        json.loads(min(RELEASED.glob("gateway@*/tokens.json")).read_text())["trajectories"],
    )
    assert line["input_ids"] == stored["prompt_ids"] + stored["response_ids"]
    for key, own in (("loss_mask", "response_mask"), ("logprobs", "response_logprobs")):
        assert line[key] == [0] * len(stored["prompt_ids"]) + stored[own]


def test_the_report_groups_failures_and_shows_partial_rewards(space):
    figures = json.loads(uni_agent(space, "report", *of_run(space), "--json"))
    assert {each["group"]: each["count"] for each in figures["failures"]} == {"loop": 3, "other": 4}
    assert (figures["rewards"]["partial"], figures["rewards"]["mean"]) == (4, 0.5)
    text = uni_agent(space, "report", *of_run(space))
    assert "A loop of repeated calls" in text and "4 partial rewards: mean 0.25" in text


@pytest.mark.parametrize(
    ("calls", "loops"),
    [("aaaa", True), ("aaab", False), ("xabababab", True), ("abcabcabcabc", True), ("abacadaeaf", False)],
)
def test_what_counts_as_a_loop(calls, loops):
    assert any(map(LoopWatch().is_loop, calls)) is loops
