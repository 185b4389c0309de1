import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.runs import Workspace, command_row
from uni_agent.cli.main import main
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile
from uni_agent.errors import BadInput
from uni_agent.files import read_records
from uni_agent.scripted import Script
from uni_agent.yaml_files import read_yaml

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be with no mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(tmp_path, save):
    rows = [{"text": "é\u2028漢"}, {"n": 2}]
    (tmp_path / "f").write_bytes(save("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)))
    assert [row for _, row in read_records(tmp_path / "f")] == rows
    (tmp_path / "f").write_bytes(save("name: é\nenv_vars:\n  A: off\n  B: 1.10\n  C: 007\nday: 2024-01-02\n"))
    assert read_yaml(tmp_path / "f") == {
        "name": "é",
        "env_vars": {"A": "off", "B": "1.10", "C": "007"},
        "day": "2024-01-02",
    }


def test_a_config_written_as_json_keeps_its_emoji(tmp_path):
    (tmp_path / "f").write_text(json.dumps({"🙂": ["\ufeff🙂"]}))
    assert read_yaml(tmp_path / "f") == {"🙂": ["\ufeff🙂"]}


def test_a_script_needs_no_quotes_around_numbers(tmp_path):
    (tmp_path / "f").write_text("conversations: [{match: 11099, turns: [{status: 429, retry_after: 2, content: 42}]}]")
    (conversation,) = Script.load(tmp_path / "f").conversations
    assert (conversation.match, conversation.turns[0].retry_after, conversation.turns[0].content) == (
        "11099",
        "2",
        "42",
    )


def test_nulls_that_parquet_adds_mean_not_set(tmp_path):
    rows = [command_row("a", task={"eval_timeout": 9, "sandbox": {"image": "i"}}, setup="x"), command_row("b")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "c.yaml").write_text("{name: command, eval_timeout: 5, agent: {name: nop}}")
    resolver = Resolver(TaskConfigFile.load(tmp_path / "c.yaml"), RunEndpoint())
    configs = [resolver.resolve(row, place) for place, row in read_records(tmp_path / "rows.parquet")]
    assert [(c.options.eval_timeout, c.sandbox.image, c.metadata.setup) for c in configs] == [
        (9, "i", "x"),
        (5, None, ""),
    ]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("name: a\nname: b", "line 2.*given twice"),
        ("name: a\nagent:\n\tname: b", "line 3.*spaces"),
        ("name: a\napi_key: 'sk-secret", "line 2"),
        ("name: a\n---\nname: b", "second document"),
        ("- name: a\n- name: a", "two entries"),
        ("- agent: {}", "'name' is missing"),
        ("# nothing", "no entry"),
        ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("&a [*a]", "nested"),
        ("[" * 5000, "nested"),
        (BOMB, "aliases"),
        ("name: a\nagent:\n  name:\xa0b\n  max_steps: 1", "Line 3 has a no-break space"),
        ('name: a\nb: "\\ud83d"', "line 2.*half of a character"),
    ],
    ids=range(13),
)
def test_bad_yaml(tmp_path, text, said):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(BadInput, match=said) as caught:
        TaskConfigFile.load(tmp_path / "c.yaml")
    assert "c.yaml" in str(caught.value) and "sk-secret" not in str(caught.value)


GOOD = json.dumps(command_row("a")).encode() + b"\n"


@pytest.mark.parametrize(
    ("data", "flags", "said"),
    [
        (GOOD + b'{"prompt": ', [], "rows.jsonl, line 2: not valid JSON"),
        (GOOD + b"[1]", [], "line 2: not a JSON object"),
        (GOOD + b'{"a": "\xe9"}', [], "line 2: not UTF-8"),
        (GOOD + b'{"a":' * 100 + b"1" + b"}" * 100, [], "line 2: nested"),
        (GOOD + b'{"test_patch": ""}', [], "preprocess"),
        (GOOD + GOOD.replace(b'"verify"', b'"verity"'), [], "line 2 ('a'): metadata.verify: is missing"),
        (GOOD.replace(b"command", b"comand"), [], "Did you mean 'command'"),
        (b"PAR1 and no more", [], "damaged parquet"),
        (b"", [], "no rows"),
        (GOOD, ["--data-path", "nowhere.jsonl"], "nowhere.jsonl: there is no such file"),
        (GOOD, ["--instance-ids", "a,b"], "no row 'b'"),
        (GOOD, ["--concurrency", "0"], "--concurrency"),
        (GOOD, ["--n", "two"], "--n"),
        (GOOD, ["--concurency", "1"], "Did you mean '--concurrency'"),
        (GOOD, ["--run-id", "../x"], "--run-id"),
        (GOOD, ["--log-dir", "/proc/x"], "--log-dir"),
        (GOOD, ["--result-path", "/proc/x/r.json"], "--result-path"),
        (GOOD, ["--model", "\udcff"], "--model: holds bytes that are not UTF-8"),
        (GOOD, ["--set", "sandbox.provider="], "sandbox.provider: has no value"),
        (GOOD, ["--instance-ids", "\ufeffa\r\nb\r"], "no row 'b'"),
    ],
    ids=range(20),
)
def test_bad_input_is_exit_2_before_anything_runs(tmp_path, capsys, data, flags, said):
    space = Workspace(tmp_path, config={"name": "command", "agent": {"name": "nop"}})
    space.data.write_bytes(data)
    assert main(["run", *space.flags(), *flags]) == 2
    assert said in capsys.readouterr().err
    assert not list(space.log_dir.glob("*")) and not space.result.exists()


def test_rows_past_the_limit_are_not_validated(tmp_path):
    space = Workspace(tmp_path, config={"name": "command", "agent": {"name": "nop"}})
    space.data.write_bytes(GOOD + b"junk")
    assert space.run("--limit", 1).status == 0
