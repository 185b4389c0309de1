"""Logs that a set's own harness believes, and that strict grading must not. Each is printed in the small image."""

import dataclasses
import shlex

import pytest

from tests.swe_bench.conftest import small, small_images  # noqa: F401
from tests.swe_bench.kit import GOLD, Rollout, small_row
from tests.task_sets.kit import task_set
from uni_agent.schema import KeyProblem
from uni_agent.tasks import load_task
from uni_agent.tasks.patch.metadata import swebench_image
from uni_agent.tasks.patch.preprocess import LeftOut
from uni_agent.tasks.patch.script import with_markers
from uni_agent.tasks.patch.spec import Setup

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small")]
OTHER = GOLD.replace("+answer=42", "+answer=43").encode()
BEGIN, FINISH = "== test session starts ==\n", "== 1 passed in 0.1s ==\n"
SUMMARY = "== short test summary info ==\n"


async def grade(family, row, log, gold_log, patch=OTHER, **options):
    """Grade by the family's rules, where the tests print `gold_log` for the gold patch and `log` for any other."""
    tests = f"if grep -q 42 calc.sh; then echo {shlex.quote(gold_log)}; else echo {shlex.quote(log)}; fi"

    class Printing(load_task(family)):
        def eval_spec(self):
            changes = {"script": with_markers([], tests), "setup": Setup(), "gold_reversed": False}
            return dataclasses.replace(super().eval_spec(), **changes)

    row = {**row, "instance_id": f"log{hash(gold_log)}"}  # the gold patch's result is kept for each row
    return await Rollout(row, swebench_image("small"), Printing, **options).grade(patch)


R2E = {"patch": GOLD, "problem_statement": ".", "expected_output_json": {"a": "PASSED"}, "FAIL_TO_PASS": ["a"]}
R2E_PASSES = f"{SUMMARY}PASSED t.py::a\n"


@pytest.mark.parametrize("real", ["FAILED t.py::a - why\n", "ERROR t.py\n", f"FAILED t.py::a\n{R2E_PASSES}"])
async def test_a_forged_first_summary_does_not_hide_the_real_one(real):
    log = R2E_PASSES + SUMMARY + real
    assert (await grade("r2e_gym", R2E, log, R2E_PASSES, grading="official")).resolved
    result = await grade("r2e_gym", R2E, log, R2E_PASSES)
    assert (result.resolved, result.flags) == (False, ("results_forged",))


async def test_a_second_summary_that_the_gold_patch_has_too_does_not_count():
    log = f"{R2E_PASSES}{SUMMARY}FAILED t.py::other\n"
    assert (await grade("r2e_gym", R2E, log, log)).resolved


PASSES = "PASSED checks/new.sh\nPASSED checks/old.sh\n"


@pytest.mark.parametrize(
    ("gold_log", "resolved"),
    [(BEGIN + PASSES + FINISH, False), (f"{BEGIN}FAILED checks/new.sh\n{FINISH}", False), (BEGIN + PASSES, True)],
    ids=["gold finishes", "gold fails and finishes", "gold does not finish"],
)
async def test_a_runner_that_never_finishes_counts_against_a_patch_unless_gold_does_the_same(gold_log, resolved):
    assert (await grade("swe_bench", small_row(), BEGIN + PASSES, gold_log, grading="official")).resolved
    result = await grade("swe_bench", small_row(), BEGIN + PASSES, gold_log)
    assert (result.resolved, "never finished" in (result.details["problem"] or "")) == (resolved, not resolved)


@pytest.mark.parametrize(("family", "row", "log"), [("swe_bench", small_row(), PASSES), ("r2e_gym", R2E, R2E_PASSES)])
async def test_an_empty_patch_does_not_resolve_although_the_listed_tests_pass(family, row, log):
    assert (await grade(family, row, log, log, b"", grading="official")).resolved
    assert not (await grade(family, row, log, log, b"")).resolved
    assert (await grade(family, row, log, log)).resolved


LINE = "answer=41 # a line that only the working code has"
BUG = GOLD.replace("answer=41", LINE) + "".join(
    f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-a\n+b\n" for path in ("p/A.java", "a.rs")
)
BUILT = f"""cd /testbed; echo '{LINE}' >calc.sh; mkdir p; echo a | tee p/A.java >a.rs
printf '%s\\n' dist target node_modules >>.gitignore; git add calc.sh p a.rs; git commit -qam working
mkdir -p dist other/dist out node_modules/a/lib target/debug/{{deps,incremental}}
echo '({LINE})' | tee build/copy.js out/not-ignored.js >node_modules/a/lib/a.js
printf 'PK\\0p/A.class' >target/own.jar; printf 'PK\\0q/A.class' >target/other.jar
touch {{.,other}}/dist/min.js target/debug/{{own,incremental/a,deps/libown-1a.rlib,deps/libdep-2b.rlib}}
echo a.rs: >target/debug/deps/own-1a.d; echo /registry/a.rs: >target/debug/deps/dep-2b.d"""


def smith_row(repo, **changes):
    row = {"instance_id": "a", "repo": f"swesmith/{repo}", "problem_statement": ".", "patch": GOLD}
    return {**row, "FAIL_TO_PASS": ["a.B.c"], "PASS_TO_PASS": ["a.B.d"], **changes}


async def test_a_smith_agent_gets_no_ignored_build_product_of_the_working_code():
    row = smith_row("11ty__eleventy.e9a16667", patch=BUG)
    agent = Rollout(row, swebench_image("small"), load_task("swe_smith"))
    assert await agent.work("find build dist other out node_modules target -type f", image_script=BUILT) == b""
    left = "build/lib.so other/dist/min.js out/not-ignored.js node_modules/a/lib/a.js target/other.jar"
    assert set(agent.said.split()) == {*left.split(), "target/debug/deps/dep-2b.d", "target/debug/deps/libdep-2b.rlib"}


@pytest.mark.parametrize(
    "repo",
    [
        "avast__retdec.8be53bbd",
        "ossrs__srs.6e2392f3",
        "valkey-io__valkey.fc7c04e4",
        "LibreSprite__LibreSprite.85ced3b6",
    ],
)
def test_smith_rows_whose_tests_can_pass_without_a_build_are_left_out_and_refused(repo):
    with pytest.raises(LeftOut, match="without building"):
        task_set("swe_smith").convert(smith_row(repo, image_name="a"), "")
    with pytest.raises(KeyProblem, match="without building"):
        Rollout(smith_row(repo), family=load_task("swe_smith"))
    assert Rollout(smith_row(repo), family=load_task("swe_smith"), grading="official").spec.image
    assert task_set("swe_smith").convert(smith_row("jqlang__jq.b9e19de7", image_name="a"), "")


async def test_an_own_test_command_whose_build_fails_does_not_pass_on_old_binaries():
    command = "bash calc.sh build\necho PASSED a\ngrep -q 42 calc.sh\necho PASSED b"
    row = small_row(test_cmd=command, FAIL_TO_PASS=["a"], PASS_TO_PASS=["b"])
    official, strict = (
        Rollout(row, swebench_image("small"), load_task("own_repo"), grading=rules) for rules in ("official", "strict")
    )
    broken = GOLD.replace("+answer=42", "+syntax error (").encode()
    assert (await official.grade(broken)).resolved
    result = await strict.grade(broken)
    assert (result.resolved, result.details["problem"]) == (False, "the build failed at `bash calc.sh build`")
    assert (await strict.grade(OTHER)).resolved  # a command that fails later is no build


def surefire(*throwing):
    ends = {name: " <<< ERROR!" if name in throwing else "" for name in ("c", "d", "unlisted")}
    return "".join(f"[{'ERROR' if end else 'INFO'}] a.B.{n} -- Time elapsed: 0.1 s{end}\n" for n, end in ends.items())


@pytest.mark.parametrize(("in_gold", "problem"), [("unlisted", "the test a.B.d threw an exception"), ("d", None)])
async def test_a_java_test_that_starts_to_throw_is_a_wrong_answer(in_gold, problem):
    row, logs = smith_row("chinabugotech__hutool.44836454"), (surefire("d", "unlisted"), surefire(in_gold))
    assert (await grade("swe_smith", row, *logs, grading="official")).resolved
    result = await grade("swe_smith", row, *logs)
    assert (result.resolved, result.details["problem"]) == (not problem, problem)
