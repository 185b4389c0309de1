import json
import os
import subprocess

import pytest

from tests.reading.journals import command, put, write_run
from tests.support.parts import reference_env
from uni_agent.results.claim import Claim

TASKS = {"x__1": "RR", "x__2": "RW", "y__1": "TE", "y__2": "W."}


@pytest.fixture
def report(tmp_path, capsys):
    return lambda *words, **kwargs: command(capsys, "report", "--log-dir", tmp_path, *words, **kwargs)


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_figures_agree_with_the_result_file(tmp_path, report):
    result = json.loads(write_run(tmp_path, "r", TASKS).read_text())
    figures = json.loads(report("--run-id", "r", "--json").out)
    for key in ("counts", "resolve_rate", "resolve_rate_graded", "ci95", "pass_at_k", "num_prompts", "n"):
        assert figures[key] == result[key]


def test_the_report_has_each_figure(tmp_path, report):
    more = {("x__2", 1): {"attempts": 2, "flags": ["empty_patch"]}, ("y__1", 1): {"attempts": 3}}
    write_run(tmp_path, "r", TASKS, fields=lambda *key: more.get(key, {}))
    lines = lines_of(report("--run-id", "r").out)
    assert lines[0] == "Run r: stopped"
    assert "no model's score" in lines[2]
    assert lines[4].startswith("Resolve rate 37.5% 3 of 8; 95% interval ")
    assert {
        "Of those graded 50.0% 3 of 6",
        "pass@2 50.0%",
        "No verdict yet: 1 ended in an error and 1 are pending.",
        "The resolve rate, its interval and pass@k count them as unresolved. The rate can reach 62.5%.",
        "Verdicts that needed a retry: 1 of 6",
        "x 4 3 1 0 0 0 75.0%",
        "y 4 0 1 1 1 1 0.0%",
        "submitted 5 3",
        "run_timeout 1 0",
        "empty_patch 1",
        "1 like: HTTP 500",
        "prompt tokens 700 100 100 100",
        "model 35.0 s 5.00 s 5.00 s 5.00 s 50.0%",
        "other 3.50 s 500 ms 500 ms 500 ms 5.0%",
    } <= set(lines)


def test_errors_are_grouped_by_what_they_share(tmp_path, report):
    messages = {f"t{at}": f"HTTP 500 for t{at}, request 9f3c2a7b{at} after 1.{at} s" for at in range(3)}
    messages["u"] = "HTTP 503 for u, request 9f3c2a7b1 after 1.0 s"
    write_run(tmp_path, "r", dict.fromkeys(messages, "E"), fields=lambda uid, _: {"error": messages[uid]})
    figures = json.loads(report("--run-id", "r", "--json").out)
    assert [cause["count"] for cause in figures["errors"][0]["causes"]] == [3, 1]
    assert figures["resolve_rate_graded"] is None
    assert "Of those graded - 0 of 0" in lines_of(report("--run-id", "r").out)


def test_text_of_a_run_cannot_act_on_the_terminal(tmp_path, report):
    write_run(tmp_path, "r", {"\x1b[2J__1": "E"}, fields=lambda *_: {"error": "a\x1b]0;title\x07\nResolve rate 100%"})
    out = report("--run-id", "r").out
    assert "\x1b" not in out
    assert out.count("\nResolve rate") == 1


def test_a_running_run_with_a_torn_last_line(tmp_path, report):
    write_run(tmp_path, "r", {"a": "R", "b": "."})
    with open(tmp_path / "r.journal.jsonl", "ab") as journal:
        journal.write(b'{"type": "rec')
    with Claim(tmp_path, "r"):
        assert report("--run-id", "r").out.startswith("Run r: running")


def test_the_list_survives_an_empty_and_a_broken_journal(tmp_path, report):
    assert "holds no runs" in report().out
    write_run(tmp_path, "good", {"a": "R"})
    (tmp_path / "new.journal.jsonl").touch()
    (tmp_path / "bad.journal.jsonl").write_text("[1]\n")
    out, err = report()
    assert [line.split()[0] for line in out.splitlines()[:3]] == ["Run", "new", "good"]
    assert "bad.journal.jsonl" in err
    assert "0 tasks" in report("--run-id", "new").out
    assert [run["state"] for run in json.loads(report("--json").out)] == ["stopped", "complete"]


def test_the_text_stays_short_for_a_large_run(tmp_path, report):
    write_run(tmp_path, "r", {f"repo{at}__1": "RWTE" * 5 for at in range(100)})
    out = report("--run-id", "r").out
    assert len(out.splitlines()) < 100
    assert "and 70 smaller ones" in out
    assert [line.split()[0] for line in out.splitlines() if line.startswith("pass@")][-2:] == ["pass@16", "pass@20"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--run-id", "frist"], "Did you mean 'first'?"),
        (["--run-id", "../first"], "cannot name a file"),
        (["--log-dir", "/no/such/folder"], "is not a folder"),
        (["--predictions", "p.jsonl"], "needs --run-id"),
        (["--run-id", "first", "--rollout-index", "0"], "with --predictions"),
        (["--run-id", "first", "--predictions", "p.jsonl", "--rollout-index", "1"], "from 0 to 0"),
        (["--run-id", "first", "--predictions", "."], "it is a folder"),
        (["--run-id", "first", "--predictions", "first.journal.jsonl"], "names a journal"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, report, words, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path, "first", {"a": "R"})
    assert message in report(*words, status=2).err


def predictions(path):
    return {each["instance_id"]: each["model_patch"] for each in map(json.loads, path.read_text().splitlines())}


def test_predictions_keep_each_byte_and_name_each_exception(tmp_path, report):
    exact = "+é\u2028\r\n\n"
    patches = {"ok": exact.encode(), "ok#2": b"2", "empty": b"", "latin": b"+caf\xe9\n", "hook": b"h", "error": b"e"}
    tasks = {**dict.fromkeys([*patches, "lost", "link", "pipe"], "W"), "error": "E", "later": "."}
    write_run(tmp_path, "r", tasks, fields=lambda uid, _: {"flags": ["steering_files_left_out"] * (uid == "hook")})
    for uid, patch in patches.items():
        put(tmp_path, "r", uid, "patch.diff", patch)
    put(tmp_path, "r", "link", "task.log", b"").with_name("patch.diff").symlink_to(__file__)
    os.mkfifo(put(tmp_path, "r", "pipe", "task.log", b"").with_name("patch.diff"))
    out = report("--run-id", "r", "--predictions", tmp_path / "p.jsonl").out
    assert predictions(tmp_path / "p.jsonl") == {"ok": exact, "empty": "", "latin": "+caf\ufffd\n", "hook": "h"}
    for said in (
        "for 4 of 10 tasks",
        "same instance: 1 (ok#2)",
        "empty patch: 1 (empty)",
        "may not apply: 1 (latin)",
        "may disagree: 1 (hook)",
        "get them): 1 (error)",
        "can be read: 3 (lost, link, pipe)",
        "pending: 1 (later)",
    ):
        assert said in out


def test_predictions_never_pick_the_best_rollout(tmp_path, report):
    write_run(tmp_path, "r", {"a": "WR", "b": "ER"})
    for uid, index in (("a", 0), ("a", 1), ("b", 0), ("b", 1)):
        put(tmp_path, "r", uid, "patch.diff", f"{uid}{index}".encode(), index)
    path = tmp_path / "new" / "p.jsonl"
    assert "rollout 0 of 0 to 1" in report("--run-id", "r", "--predictions", path).out
    assert predictions(path) == {"a": "a0"}
    report("--run-id", "r", "--predictions", path, "--rollout-index", 1)
    assert predictions(path) == {"a": "a1", "b": "b1"}


def test_a_run_with_no_patches_leaves_the_file_alone(tmp_path, report):
    write_run(tmp_path, "r", {"a": "R"})
    (tmp_path / "p.jsonl").write_text("kept")
    assert "no graded patch" in report("--run-id", "r", "--predictions", tmp_path / "p.jsonl", status=2).err
    assert (tmp_path / "p.jsonl").read_text() == "kept"
    assert not list(tmp_path.glob(".p.jsonl*"))


# The harness's own reader, without the imports of its module.
OFFICIAL_READER = """
import ast, json, pathlib, sys, sysconfig
tree = ast.parse(pathlib.Path(sysconfig.get_path("purelib"), "swebench/harness/utils.py").read_text())
exec(ast.unparse(next(node for node in tree.body if getattr(node, "name", "") == "get_predictions_from_file")))
print(json.dumps(get_predictions_from_file(sys.argv[1], "", "")))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["p.jsonl", "p.json"])
def test_the_official_harness_reads_the_predictions(tmp_path, report, name):
    write_run(tmp_path, "r", {"a": "R", "b": "W"})
    for uid in "ab":
        put(tmp_path, "r", uid, "patch.diff", f"+{uid}é\r\n".encode())
    report("--run-id", "r", "--predictions", tmp_path / name)
    python = reference_env("swebench==5.0.2", "unidiff", no_deps=True)
    read = json.loads(subprocess.check_output([python, "-I", "-c", OFFICIAL_READER, tmp_path / name]))
    assert read == [
        {"instance_id": uid, "model_name_or_path": "scripted", "model_patch": f"+{uid}é\r\n"} for uid in "ab"
    ]
