import json

import pytest

from tests.reading.journals import command, write_run


@pytest.fixture
def compare(tmp_path, capsys):
    def run(a, b, *words, manifests=(None, None), **kwargs):
        files = [
            write_run(tmp_path, name, tasks, manifest=about)
            for name, tasks, about in zip("ab", (a, b), manifests, strict=True)
        ]
        return command(capsys, "compare", *files, *words, **kwargs)

    return run


def tasks(letters):
    return {f"t{at:02}": each for at, each in enumerate(letters)}


def test_a_planted_difference_is_found(tmp_path, capsys, compare):
    a, b = tasks("R" * 20 + "W" * 20), tasks("W" + "R" * 31 + "T" * 8)
    out, err = compare(a, dict(reversed(b.items())), "--json")
    found = json.loads(out)
    assert list(found) == ["delta", "ci95", "p_value", "gained", "lost"]
    assert (found["gained"], found["lost"]) == ([f"t{at}" for at in range(20, 32)], ["t00"])
    assert 0 < found["ci95"][0] < found["delta"] == 11 / 40 < found["ci95"][1]
    assert found["p_value"] == pytest.approx(28 / 2**13)
    assert not err
    assert "B is better than A" in command(capsys, "compare", "--log-dir", tmp_path, "a", "b").out
    out = command(capsys, "compare", tmp_path / "b.json", tmp_path / "a.json").out
    assert "B - A: -27.5 points over 40 paired tasks" in out
    assert "B is worse than A" in out


def test_equal_runs(compare):
    out = compare(tasks("RWR"), tasks("RWR")).out
    assert "p = 1)" in out
    assert "Chance could explain this" in out
    assert "The manifests are the same." in out


def test_an_outage_is_not_a_lost_task(compare):
    out, err = compare(tasks("R" * 30), tasks("R" * 15 + "E" * 10 + "." * 5), "--json")
    found = json.loads(out)
    assert (found["delta"], found["p_value"], found["lost"]) == (0, 1, [])
    assert "In B, 10 of 30 rollouts ended in an error" in err
    assert "In B, 5 of 30 rollouts are pending" in err
    assert "no verdict in one of the runs, left out: 15 (t15," in err
    assert "differ by -50.0 points" in err


def test_different_tasks_and_rollouts_per_task(compare):
    out = compare({"a": "W", "b": "R", "c": "R"}, {"a": "RWEW", "b": "RRRR", "d": "WWWW"}).out
    assert "cover different tasks. Only in A, and left out: 1 (c)." in out
    assert "Only in B, and left out: 1 (d)." in out
    assert "differ in rollouts per task" in out
    assert "+16.7 points over 2 paired tasks" in out
    assert "a  0/1 -> 1/3" in out


def test_differences_of_the_manifests(compare):
    a = {"config": {"t": {"steps": 50, "prompt": [{"content": "long " * 99 + "old"}], "same": [1]}}, "gone": None}
    b = {"config": {"t": {"steps": 100, "prompt": [{"content": "long " * 99 + "new"}], "same": [1]}}, "new": {"x": 1}}
    lines = compare(tasks("R"), tasks("R"), manifests=(a, b)).out.splitlines()
    assert lines[lines.index("The manifests differ in:") + 1 :] == [
        "  config.t.steps: 50 -> 100",
        '  config.t.prompt[0].content: ...long long long long old" -> ...long long long long new"',
        "  gone: null -> (not set)",
        '  new: (not set) -> {"x":1}',
    ]


@pytest.mark.parametrize(("b", "message"), [({"b": "R"}, "share no task"), ({"a": "E"}, "has a verdict in both")])
def test_runs_that_cannot_be_paired(compare, b, message):
    assert message in compare({"a": "R"}, b, status=2).err


def test_instance_ids_and_outcomes_are_enough(tmp_path, capsys):
    (tmp_path / "a.json").write_text('{"rollouts": [{"instance_id": "t", "outcome": "resolved"}]}')
    assert "no manifest" in command(capsys, "compare", tmp_path / "a.json", tmp_path / "a.json").out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_that_windows_saved_again(tmp_path, capsys, encoding):
    saved = tmp_path / "saved.json"
    saved.write_text(write_run(tmp_path, "b", {"é": "R"}).read_text("utf-8"), encoding, newline="\r\n")
    out = command(capsys, "compare", write_run(tmp_path, "a", {"é": "W"}), saved, "--json").out
    assert json.loads(out)["gained"] == ["é"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is not JSON"),
        (b"[" * 5000, "is not JSON"),
        (b"PAR1\x15\x80", "is not UTF-8 text"),
        (b"[]", "no list `rollouts`"),
        (b'{"format_version": 2}', "Upgrade uni-agent"),
        (b'{"rollouts": [3]}', "rollouts[0] has no instance_id"),
        (b'{"rollouts": [{"instance_id": "a", "outcome": []}]}', "the outcome of rollouts[0]"),
    ],
    ids=range(8),
)
def test_bad_files(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "bad.json").write_bytes(content)
    err = command(capsys, "compare", write_run(tmp_path, "a", {"a": "R"}), tmp_path / "bad.json", status=2).err
    assert "bad.json" in err
    assert message in err
