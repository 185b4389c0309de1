"""Hugging Face's `datasets` loads what `export` writes, also past the chunk from which it infers the columns."""

import json

import pytest

from tests.after_a_run.kit import read_lines
from tests.reading.journals import command, put, write_run
from tests.support.runs import SUBMIT, Workspace, command_row, replay
from uni_agent.results import layout
from uni_agent.results.conversation import ConversationLog, read_conversation
from uni_agent.results.export import FIRST_CHUNK
from uni_agent.scripted import ScriptedModel

pytestmark = pytest.mark.slow
ROLLOUTS = 44
LONG = {"role": "user", "content": "Größe" + "x" * (FIRST_CHUNK // 40)}  # 40 of these fill the first chunk
SCHEMA = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "additionalProperties": False}
TODOS = {"todos": {"type": "array", "items": {"type": ["string", "null"]}}, "limit": {"type": "number", "default": 2}}
CLI_TOOL = {
    "type": "function",
    "function": {"name": "TodoWrite", "strict": False, "parameters": SCHEMA | {"properties": TODOS}},
}


@pytest.fixture(scope="module")
def conversations(tmp_path_factory):
    """Messages and tools by the kind of agent. ReAct's are those of a real rollout."""
    space = Workspace(tmp_path_factory.mktemp("run"), [command_row("a")])
    with ScriptedModel(replay("touch done", SUBMIT)) as model:
        run = space.run(model=model)
    real = read_conversation(space.log_dir / run.result["rollouts"][0]["log_id"])
    thought = {"role": "assistant", "content": "Done.", "reasoning_content": "It is easy."}
    return {
        "react": (real.messages, real.tools),
        "no tools": ([{"role": "assistant", "content": "42"}], []),
        "cli": ([*real.messages, thought], [CLI_TOOL]),
    }


@pytest.fixture
def export_and_load(tmp_path, capsys, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or it reports each load to the hub

    def run(form, suffix):
        output = tmp_path / f"out.{suffix}"
        flags = ["--log-dir", tmp_path / "logs", "--run-id", "r", "--format", form, "--output", output]
        assert f"Wrote {ROLLOUTS} " in command(capsys, "export", *flags).out
        loader = {"jsonl": "json", "parquet": "parquet"}[suffix]
        return list(datasets.load_dataset(loader, data_files=str(output), split="train", cache_dir=tmp_path / "cache"))

    write_run(tmp_path / "logs", "r", {"a": "R" * (ROLLOUTS - 1) + "W"})
    return run


def without_nulls(message):
    return {key: value for key, value in message.items() if value is not None}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(("first", "last"), [("react", "react"), ("no tools", "react"), ("react", "cli")])
def test_messages_load_whatever_comes_late(conversations, export_and_load, tmp_path, first, last, suffix):
    stored = [conversations[kind] for kind in [first] * (ROLLOUTS - 1) + [last]]
    for index, (messages, tools) in enumerate(stored):
        folder = put(tmp_path / "logs", "r", "a", layout.TASK_LOG, b"", index).parent
        ConversationLog(folder).replace([LONG, *messages], tools)
    rows = sorted(export_and_load("messages", suffix), key=lambda row: row["rollout_index"])
    for row, (messages, tools) in zip(rows, stored, strict=True):
        assert (json.loads(row["tools"]) if suffix == "parquet" else row["tools"]) == tools
        expected = [without_nulls(message) | {"content": message.get("content") or ""} for message in messages]
        assert (
            list(map(without_nulls, row["messages"][1:])) == expected
            and row["messages"][0]["content"] == LONG["content"]
        )
    if suffix == "jsonl" and first == last:
        assert [line["rollout_index"] for line in read_lines(tmp_path / "out.jsonl")] == list(range(ROLLOUTS))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_tokens_load_exactly(export_and_load, tmp_path, suffix):
    prompt, logprobs = [151_000] * (FIRST_CHUNK // 520), [-0.12345678901234568, 0.0]
    each = {"prompt_ids": prompt, "response_ids": [7, 8], "response_mask": [1, 0], "response_logprobs": logprobs}
    for index in range(ROLLOUTS):
        put(tmp_path / "logs", "r", "a", layout.TOKENS, json.dumps({"trajectories": [each]}).encode(), index)
    rows, zeros = export_and_load("tokens", suffix), [0] * len(prompt)
    assert [row["reward"] for row in rows] == [1] * (ROLLOUTS - 1) + [0]
    assert rows[-1]["input_ids"] == [*prompt, 7, 8] and rows[-1]["loss_mask"] == [*zeros, 1, 0]
    assert rows[-1]["logprobs"] == zeros + logprobs


def test_a_line_that_is_too_long_for_datasets_is_pointed_out(tmp_path, capsys):
    write_run(logs := tmp_path / "logs", "r", {"a": "RR"})
    for index, length in enumerate((10, 100_000)):
        each = {"prompt_ids": [151_000] * length, "response_ids": [7], "response_mask": [1], "response_logprobs": [0.0]}
        put(logs, "r", "a", layout.TOKENS, json.dumps({"trajectories": [each]}).encode(), index)
    flags = ["export", "--log-dir", logs, "--run-id", "r", "--format", "tokens", "--output"]
    assert "1 rollouts have a line of about 1 MB" in command(capsys, *flags, tmp_path / "out.jsonl").out
    assert "1 MB" not in command(capsys, *flags, tmp_path / "out.parquet").out
