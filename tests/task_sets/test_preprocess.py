import json
import subprocess
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from tests.swe_bench.kit import small_row
from tests.task_sets.kit import FAMILIES, preprocessed_spec, published, read, source_of, task_set
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile
from uni_agent.config.rows import task_of
from uni_agent.errors import BadInput
from uni_agent.tasks.patch import diffs, rows


def preprocess(family, source, folder, *flags):
    status = task_set(family).main(["--local-save-dir", str(folder), "--dataset", str(source), *flags])
    return read(folder / task_set(family).file_name) if status == 0 else status


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def resolve(row, **entry):
    config = TaskConfigFile.of({"name": task_of(row)["name"], "agent": {"name": "oracle"}, **entry}, "config.yaml")
    return Resolver(config, RunEndpoint()).resolve(row, "row 1")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_real_row_that_has_a_statement_preprocesses_and_resolves(family, tmp_path, capsys):
    records = published(family)
    wanted = [record for record in records if record["problem_statement"]]
    written = preprocess(family, source_of(family), tmp_path)
    output = capsys.readouterr()
    assert f"Wrote {len(wanted)} rows" in output.out and "100%" in output.err
    assert ("Left out 8 rows: an empty problem statement" in output.out) == (family == "swe_smith")
    for record, row in zip(wanted, written, strict=True):
        config = resolve(row)
        named = record.get("docker_image") or record.get("image_name") or record.get("image")
        derived = "xingyaoww/sweb.eval.x86_64." + config.instance_id.lower().replace("__", "_s_")
        assert config.sandbox.image == (named or derived).removesuffix(":latest")
        assert config.metadata.problem_statement in row["prompt"][0]["content"]
        assert "[ISSUE]" not in row["prompt"][0]["content"]
        assert config.make_task().tests.gold


UPSTREAM = "instance_id repo base_commit patch test_patch problem_statement FAIL_TO_PASS PASS_TO_PASS"


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_rows_as_verl_project_uni_agent_writes_them_give_the_same_tests(family):
    for record in published(family):
        metadata = {key: record[key] for key in UPSTREAM.split()}
        if family == "swe_rebench":
            metadata |= {key: record[key] for key in ("FAIL_TO_FAIL", "PASS_TO_FAIL")}
            metadata |= {key: record["install_config"][key] for key in ("install", "log_parser", "test_cmd")}
        else:
            metadata["version"] = record["version"]
        prompt = [{"role": "system", "content": "Fix it."}, {"role": "user", "content": record["problem_statement"]}]
        task = {"name": family, "sandbox": {"image": "theirs"}, "prompt": prompt, "metadata": metadata}
        config = resolve({"prompt": prompt, "extra_info": {"tools_kwargs": {"task": task}}}, run_gold_patch=True)
        ours = preprocessed_spec(family, {**record, "eval_script": None})
        assert (config.sandbox.image, config.make_task().tests) == ("theirs", ours)


def test_rows_that_cannot_run_are_counted_by_reason(tmp_path, capsys):
    (row,) = published("swe_rebench", "wcmatch-45")
    changes = [{"docker_image": None}, {"docker_image": ""}, {"problem_statement": None}, {"FAIL_TO_PASS": []}]
    last = {"docker_image": None, "image_name": "mine", "install_config": {"test_cmd": "pytest -rA", "install": None}}
    source = lines(tmp_path / "rows.jsonl", [{**row, **change} for change in [*changes, last]])
    (written,) = preprocess("swe_rebench", source, tmp_path, "--max-instances", "1")
    assert task_of(written)["sandbox"]["image"] == "mine"
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Left out 2 rows: no image",
        "Left out 1 row: an empty problem statement",
        "Left out 1 row: no FAIL_TO_PASS test",
    ]


@pytest.mark.parametrize("column", ["image", "docker_image", "image_name"])
def test_a_rows_own_image_column_is_used(column):
    assert task_of(task_set("swe_bench").convert(small_row(**{column: "a/b"}), ""))["sandbox"]["image"] == "a/b"
    task = {"name": "swe_bench", "metadata": small_row(**{column: "a/b"})}
    assert resolve({"extra_info": {"tools_kwargs": {"task": task}}}).sandbox.image == "a/b"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_list_gives_the_same_rows(tmp_path, encoding):
    records = [small_row(problem_statement="é ✓", version=2.3), small_row(instance_id="other")]
    expected = preprocess("swe_bench", lines(tmp_path / "rows.json", records), tmp_path)
    (tmp_path / "rows.json").write_text(
        "\n " + json.dumps(records, indent=1, ensure_ascii=False), encoding, None, "\r\n"
    )
    assert preprocess("swe_bench", tmp_path / "rows.json", tmp_path) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[]", "has no rows"),
        (b"[1]", "row 1: not a JSON object"),
        (json.dumps([small_row()] * 2).encode()[:-9], "after row 1: not a valid JSON list"),
        (b'[{"a": "\xe9"}]', "Save it as UTF-8"),
        (b'[{"a": ' + b"[" * 5000 + b"]" * 5000 + b"}]", "nested more than"),
    ],
    ids=["empty", "no object", "cut", "latin-1", "deep"],
)
def test_a_bad_json_list_exits_2_and_writes_nothing(tmp_path, capsys, data, message):
    (tmp_path / "rows.json").write_bytes(data)
    assert preprocess("swe_bench", tmp_path / "rows.json", tmp_path) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["rows.json"]


def test_split_chooses_the_files_of_a_folder(tmp_path, capsys):
    (tmp_path / "set/data").mkdir(parents=True)
    for name in ("test-0", "dev-0", "dev-1"):
        table = pyarrow.Table.from_pylist([small_row(instance_id=name)])
        pyarrow.parquet.write_table(table, tmp_path / f"set/data/{name}.parquet")
    written = preprocess("swe_bench", tmp_path / "set", tmp_path, "--split", "dev")
    assert [task_of(row)["metadata"]["instance_id"] for row in written] == ["dev-0", "dev-1"]
    assert preprocess("swe_bench", tmp_path / "set", tmp_path, "--split", "train") == 2
    assert "no split `train`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "source", "split", "name"),
    [
        ("swe_bench", "princeton-nlp/SWE-bench_Verified", "test", "swe_bench_verified"),
        ("swe_bench", "princeton-nlp/SWE-bench_Lite", "test", "swe_bench_lite"),
        ("swe_bench", "princeton-nlp/SWE-bench_Lite", "dev", "swe_bench_lite_dev"),
        ("swe_bench", "someone/SWE-bench_Verified", "test", "someone_swe_bench_verified"),
        ("swe_bench", "data/lite.parquet", "test", "swe_bench_verified"),
        ("swe_rebench", "nebius/SWE-rebench", "filtered", "swe_rebench_filtered"),
        ("swe_rebench", "nebius/SWE-rebench", "test", "swe_rebench_test"),
        ("swe_smith", "SWE-bench/SWE-smith-py", "train", "swe_smith_py"),
        ("r2e_gym", "R2E-Gym/R2E-Gym-V1", "train", "r2e_gym_v1"),
    ],
)
def test_each_published_set_and_split_has_a_file_of_its_own(family, source, split, name):
    assert task_set(family).output_name(source, split) == f"{name}.parquet"


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_memory_does_not_grow_with_the_number_of_rows(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(rows, "GROUP_SIZE", 200_000)
    records = [small_row(instance_id=f"n{number}", problem_statement="x" * 50_000) for number in range(400)]
    source = lines(tmp_path / f"rows.{suffix}", records)
    if suffix == "json":
        source.write_text(json.dumps(records))
    elif suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), source)
    flags = ["--local-save-dir", str(tmp_path), "--dataset", str(source)]
    assert task_set("swe_bench").main([*flags, "--max-instances", "1"]) == 0  # so that every import is done
    tracemalloc.start()
    try:
        assert task_set("swe_bench").main(flags) == 0
        assert tracemalloc.get_traced_memory()[1] < 8 << 20  # the rows are 40 MB
    finally:
        tracemalloc.stop()


def test_r2e_gold_patches_turn_the_old_source_into_the_new_and_leave_the_tests_out(tmp_path):
    for number, record in enumerate(published("r2e_gym")):
        spec, folder = preprocessed_spec("r2e_gym", record), tmp_path / str(number)
        files = {
            diff["header"]["file"]["path"]: diff for diff in json.loads(record["parsed_commit_content"])["file_diffs"]
        }
        assert diffs.paths(spec.gold) == {path for path in files if "test" not in path.lower()}
        for path, diff in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            if diff["old_file_content"]:
                (folder / path).write_bytes(diff["old_file_content"].encode())
        subprocess.run(["git", "apply"], input=spec.gold, cwd=folder, check=True)
        for path in diffs.paths(spec.gold):
            assert (folder / path).read_bytes() == files[path]["new_file_content"].encode()
        assert spec.fail_to_pass and spec.pass_to_pass


def test_mypy_is_tested_by_the_names_of_its_cases():
    script = preprocessed_spec("swe_gym", published("swe_gym", "mypy-17071")[0]).script
    assert "pytest -n0 -rA -k 'testTypeGuard" in script and " or testTypeIs" in script


def test_pydantics_results_are_read_through_its_progress_marks():
    spec = preprocessed_spec("swe_gym", {**published("swe_gym")[0], "repo": "Pydantic/pydantic"})
    lines = ["FAILED [ 50%] t.py::a", "\x1b[31mFAILED\x1b[0m [ 9%] t.py::b[1] - why", "t.py::c PASSED"]
    found = [result for line in lines for result in spec.log_format.make()(line)]
    assert found == [("t.py::a", "FAILED"), ("t.py::b[1]", "FAILED"), ("t.py::c", "PASSED")]


def test_a_source_file_with_doctests_is_neither_hidden_nor_restored():
    (record,) = published("swe_smith", "inflect")
    spec = preprocessed_spec("swe_smith", record)
    assert "tests/test_pwd.py" in spec.protected
    assert not [path for path in spec.protected if path.startswith("inflect/")]
    assert "inflect/__init__.py" not in spec.setup.hide


@pytest.mark.parametrize("field", ["instance_id", "patch"])
def test_a_template_may_not_show_what_names_the_fix(field):
    row = task_set("swe_smith").convert(published("swe_smith", "dominate")[0], "test")
    with pytest.raises(BadInput, match=field):
        resolve(row, prompt_template=[{"role": "user", "content": f"{{{field}}}"}])


def test_an_r2e_row_whose_fix_changes_no_status_is_left_out(tmp_path, capsys):
    row = {**published("r2e_gym")[0], "expected_output_json": '{"a": "PASSED"}'}
    logs = [f"short test summary info\nPASSED t.py::a\n{more}" for more in ("", "ERROR u.py")]
    records = [{**row, "execution_result_content": json.dumps({"old_commit_res_stdout": log})} for log in logs]
    assert len(preprocess("r2e_gym", lines(tmp_path / "rows.jsonl", records), tmp_path)) == 1
    assert "Left out 1 row: a fix that changes no test's status" in capsys.readouterr().out
