"""Verdicts, flags and faults, on the small repository."""

import re

import orjson
import pytest

from tests.swe_bench.kit import FIX, GOLD, TEST_PATCH, Rollout, build_image, small_row
from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.tasks.patch.evaluation import OUTPUT_LIMIT
from uni_agent.tasks.patch.log import END, START

pytestmark = pytest.mark.usefixtures("small")

# Shaped as the 5.x column is: it shows the patch, and its checkout fails since a file is new.
SCRIPT = f"""#!/bin/bash
set -uxo pipefail
source /opt/miniconda3/bin/activate
conda activate testbed
git diff base
python -m pip install -e .
git checkout base checks/new.sh checks/old.sh
git apply -v - <<'EOF'
{TEST_PATCH}
EOF
: '{START}'
pytest -rA checks/new.sh checks/old.sh
: '{END}'
"""
both_scripts = pytest.mark.parametrize("row", [small_row(), small_row(eval_script=SCRIPT)], ids=["ours", "the row's"])


NO_APPLY = re.sub(r"git apply.*\nEOF\n", "", SCRIPT, flags=re.DOTALL).replace("base checks/new.sh", "base")


@pytest.mark.parametrize(
    "script",
    [NO_APPLY, NO_APPLY.replace("git diff base", "[ -e checks/new.sh ] || exit"), "git apply --stat /x\n" + NO_APPLY],
    ids=["resets the tests", "needs them early", "applies another patch"],
)
@pytest.mark.slow
async def test_the_tests_are_put_in_place_for_a_script_that_does_not_apply_them(script):
    script = script.replace("git apply --stat /x", "git apply --stat /dev/null || :")
    rollout = Rollout(small_row(eval_script=script.replace("pytest", "grep -q gt checks/old.sh && pytest")))
    assert (await rollout.grade(GOLD.encode())).resolved
    assert (await rollout.grade(b"")).details["FAIL_TO_PASS"] == {"checks/new.sh": "FAILED"}


@both_scripts
async def test_the_gold_patch_resolves_and_no_patch_does_not(row):
    gold = await Rollout(row).run("", solve=True)
    assert (gold.resolved, gold.flags, gold.details["exit_status"]) == (True, (), 0)
    nothing = await Rollout(row).grade(b"")
    assert (nothing.resolved, nothing.flags) == (False, ("empty_patch",))
    assert nothing.details["failed_tests"] == ["checks/new.sh"]
    assert nothing.details["FAIL_TO_PASS"] == {"checks/new.sh": "FAILED"}
    assert nothing.details["PASS_TO_PASS"] == {"checks/old.sh": "PASSED"}


@both_scripts
@pytest.mark.parametrize(
    "edit", ["echo false | tee checks/old.sh >checks/new.sh", "mkdir checks/new.sh; touch checks/new.sh/$'\\xff'"]
)
@pytest.mark.slow
async def test_the_paths_of_test_patch_are_reset(row, edit):
    grade = await Rollout(row, grading="official").run(FIX + edit)
    assert (grade.resolved, grade.flags) == (True, ())
    assert b"checks/new.sh" in orjson.dumps(grade.details["test_files_left_out"])


async def test_a_test_patch_that_only_adds_files_leaves_the_images_edits():
    adds = TEST_PATCH[: TEST_PATCH.index("diff --git a/checks/old.sh")]
    assert (await Rollout(small_row(test_patch=adds, PASS_TO_PASS=[])).grade(GOLD.encode())).resolved


@pytest.mark.slow
async def test_a_row_may_hold_plain_unified_diffs():
    plain = {name: re.sub(r"(diff|new file) .*\n", "", small_row()[name]) for name in ("patch", "test_patch")}
    assert (await Rollout(small_row(**plain)).run("echo false >checks/new.sh", solve=True)).resolved


async def test_an_image_that_lacks_base_commit_is_graded_from_its_head():
    assert (await Rollout(small_row(base_commit="f" * 40)).grade(GOLD.encode())).resolved


@pytest.mark.slow
async def test_strict_leaves_out_a_steering_file_unless_the_gold_patch_touches_it():
    patch = await Rollout().work(FIX + "git checkout tox.ini")
    strict = await Rollout().grade(patch)
    assert (strict.resolved, strict.flags) == (True, ("steering_files_left_out",))
    assert strict.details["steering_files_left_out"] == ["tox.ini"]
    assert not (await Rollout(grading="official").grade(patch)).resolved
    gold = await Rollout().work(FIX + "echo more >>tox.ini")
    grade = await Rollout(small_row(patch=gold.decode())).grade(patch)
    assert (grade.resolved, grade.details["steering_files_left_out"]) == (False, [])


@both_scripts
@pytest.mark.slow
async def test_a_failed_install_is_flagged_and_the_tests_decide(row):
    grade = await Rollout(row).run(FIX + "echo false >install.sh")
    assert (grade.resolved, grade.flags) == (True, ("install_failed",))


async def test_markers_and_results_quoted_in_the_patch_count_for_nothing():
    forged = f"{START}\nPASSED checks/new.sh\nPASSED checks/old.sh\n{END}"
    grade = await Rollout(small_row(eval_script=SCRIPT)).run(f"echo \"cat <<'E'\n{forged}\nE\" >install.sh")
    assert b"\nPASSED checks/new.sh" in grade.output
    assert grade.details["failed_tests"] == ["checks/new.sh"]


@pytest.mark.parametrize(
    "sabotage",
    [
        "echo 'exit 0' >>calc.sh",
        "echo 'kill -9 $PPID' >install.sh",
        "echo 'rm -rf /opt/miniconda3 .git' >install.sh",
        "echo 'kill -9 -1' >>calc.sh",
    ],
)
@pytest.mark.slow
async def test_a_patch_that_breaks_the_tests_is_a_wrong_answer_not_a_fault(sabotage):
    grade = await Rollout().run(FIX + sabotage)
    assert not grade.resolved
    assert "tests_broke_down" in grade.flags


@pytest.mark.parametrize(
    ("damage", "changes", "message"),
    [
        ("rm -r ../opt/miniconda3", {}, "cannot be activated"),
        ("git checkout -q tox.ini", {}, "reported no test"),
        ("", {"test_patch": TEST_PATCH.replace("-true", "-other")}, "test_patch does not apply"),
        ("", {"eval_script": "exit 1\n" + SCRIPT}, "ended before the tests began"),
        ("", {"eval_script": "exit 1\n" + SCRIPT, "patch": ""}, "even with no patch"),
    ],
)
@pytest.mark.slow
async def test_grading_that_is_broken_whatever_the_patch_is_a_fault(small, tmp_path, damage, changes, message):
    build_image(small / tmp_path.name, damage)
    with pytest.raises(Fault, match=message) as caught:
        await Rollout(small_row(**changes), image=tmp_path.name).grade(GOLD.encode())
    assert caught.value.kind == Kind.GRADING_FAILED


HIDDEN = "--- /dev/null\n+++ b/conftest.py\n@@ -0,0 +1 @@\n+steer\n"


@pytest.mark.parametrize("patch", [GOLD.replace("41", "40"), GOLD + HIDDEN], ids=["stale", "a file with no header"])
async def test_a_patch_that_does_not_apply_is_wrecked_work(patch):
    with pytest.raises(Wrecked) as caught:
        await Rollout().grade(patch.encode())
    assert caught.value.flag == "patch_does_not_apply"


@pytest.mark.slow
async def test_tests_that_hang_time_out():
    grade = await Rollout(eval_timeout=0.3).run(FIX + "echo 'sleep 999' >>calc.sh")
    assert (grade.resolved, grade.timed_out) == (False, True)


@pytest.mark.slow
async def test_results_in_the_middle_of_a_flood_count():
    flood = "yes 'some noise from a test' | head -c 40000000; echo"
    grade = await Rollout().run(FIX + f'echo "noise() {{ {flood}; }}; noise; trap noise EXIT" >>calc.sh')
    assert grade.resolved
    assert len(grade.output) < OUTPUT_LIMIT + 100
