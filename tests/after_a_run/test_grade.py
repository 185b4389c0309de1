"""`uni-agent grade`, on a small SWE-bench repository in real sandboxes."""

import json

import pytest

from tests.after_a_run.kit import of_run, uni_agent
from tests.support.parts import UNI_AGENT
from tests.support.runs import Workspace
from tests.swe_bench.conftest import small, small_images  # noqa: F401
from tests.swe_bench.kit import GOLD, preprocess, small_row
from uni_agent import BadInput
from uni_agent.batch.predictions import Predictions

pytestmark = pytest.mark.slow

IMAGE = "swebench/sweb.eval.x86_64.small"
GRADE = (*UNI_AGENT, "grade")
PLAIN = "--- a/calc.sh\n+++ b/calc.sh\n@@ -1,2 +1,2 @@\n-answer=41\n+answer=42\n # no such line\n"  # it needs fuzz
PATCHES = {"right": PLAIN.rstrip(), "wrong": GOLD.replace("42", "43"), "breaks": GOLD.replace("42", "0"), "empty": None}
ENTRIES = [
    {"instance_id": name, "model_patch": patch, "model_name_or_path": "theirs"} for name, patch in PATCHES.items()
]


def test_predictions_are_graded_as_a_run_that_resumes_and_reports(small, tmp_path):  # noqa: F811
    (source := tmp_path / "raw.jsonl").write_text(
        "".join(json.dumps(small_row(instance_id=name)) + "\n" for name in [*PATCHES, "unanswered"])
    )
    assert preprocess("--local-save-dir", tmp_path, "--dataset", source).returncode == 0
    space = Workspace(tmp_path, config={"name": "swe_bench", "sandbox": {"image_map": {"swebench/*": IMAGE}}})
    space.data, predictions = tmp_path / "swe_bench_verified.parquet", tmp_path / "predictions.json"
    predictions.write_text(json.dumps([*ENTRIES, {"instance_id": "stray", "model_patch": GOLD}]))
    flags = ["--predictions", predictions, "--run-id", "r"]
    assert space.run(*flags, "--limit", 1, command=GRADE).outcomes == ["resolved"]
    run = space.run(*flags, command=GRADE)
    assert run.outcomes == ["resolved", *["wrong_answer"] * 3] and "resumed, 3 of 4" in run.err
    assert "1 (unanswered)" in run.out and "1 (stray)" in run.out and run.result["served_model_name"] == "theirs"
    groups = json.loads(uni_agent(space, "report", *of_run(space), "--json"))["failures"]
    assert {each["group"]: each["count"] for each in groups} == {
        "no_patch": 1,
        "target_tests_fail": 2,
        "other_tests_broken": 1,
    }
    assert "predictions file" in space.run(*flags, "--result-path", predictions, command=GRADE).err
    assert "predictions file" in uni_agent(space, "report", *of_run(space), "--predictions", predictions, status=2)
    predictions.write_text(json.dumps([ENTRIES[0] | {"model_patch": ""}, *ENTRIES[1:]]))
    assert "the predictions' hash" in space.run(*flags, command=GRADE).err


def added(name, line):
    return f"diff --git a/{name} b/{name}\nnew file mode 100644\n--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+{line}\n"


def test_a_prediction_may_hold_the_images_own_edits_or_an_ignored_file(small, tmp_path):  # noqa: F811
    uncommitted = "diff --git a/tox.ini b/tox.ini\n--- a/tox.ini\n+++ b/tox.ini\n@@ -1 +1,2 @@\n [tox]\n+report\n"
    patches = {
        "own_edits": GOLD + uncommitted + added("untracked.txt", "made"),  # as `git add -A; git diff HEAD` gives them
        "ignored": GOLD.replace("+answer=42", "+. build/answer.sh") + added("build/answer.sh", "answer=42"),
        "no_such_file": GOLD + uncommitted.replace("tox.ini", "absent.ini"),
    }
    (source := tmp_path / "raw.json").write_text(json.dumps([small_row(instance_id=name) for name in patches]))
    assert preprocess("--local-save-dir", tmp_path, "--dataset", source).returncode == 0
    space = Workspace(tmp_path, config={"name": "swe_bench", "sandbox": {"image_map": {"swebench/*": IMAGE}}})
    space.data, predictions = tmp_path / "swe_bench_verified.parquet", tmp_path / "predictions.json"
    predictions.write_text(json.dumps({name: {"model_patch": patch} for name, patch in patches.items()}))
    run = space.run("--predictions", predictions, command=GRADE)
    assert run.outcomes == ["resolved", "resolved", "wrong_answer"]
    own_edits, _, no_such_file = (each["flags"] for each in run.result["rollouts"])
    assert own_edits == [] and "patch_does_not_apply" in no_such_file and not (run.folder(2) / "patch.diff").read_text()


FORMS = {
    "lines": "".join(json.dumps(entry) + "\r\n" for entry in ENTRIES),
    "list": json.dumps(ENTRIES, indent=2),
    "by id": json.dumps({name: {"model_patch": patch} for name, patch in PATCHES.items()}),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_patches(tmp_path, form, encoding):
    (path := tmp_path / "predictions").write_bytes(FORMS[form].encode(encoding))
    patches = Predictions(str(path)).patches
    assert list(patches) == list(PATCHES) and (patches["right"], patches["empty"]) == (PLAIN.encode(), b"")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "has no predictions"),
        ('[\n{"instance_id": "a",\n]', "line 3: not valid JSON"),
        ('{"instance_id": "a", "patch": "x"}', "entry 1: `model_patch` is missing"),
        ('{"a": "diff"}', "key 'a': `instance_id` is missing"),
        (FORMS["lines"] * 2, "line 5: this is the second prediction for 'right'"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, text, said):
    (path := tmp_path / "predictions").write_text(text)
    with pytest.raises(BadInput, match=said):
        Predictions(str(path))
