"""Real instances with their real test runners. benchmarks/task_sets.py runs all that have an image."""

import shlex
from unittest.mock import AsyncMock

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from tests.support.parts import ROOT, program, swe_images, task_set_images
from tests.support.runs import Workspace
from tests.task_sets.kit import link_images, read, rollout, runnable, task_set
from tests.task_sets.r2e import r2e_images
from tests.task_sets.test_preprocess import lines
from uni_agent.tasks.patch import task
from uni_agent.tasks.patch.gold import GoldResult

pytestmark = pytest.mark.slow

DOMINATE, GO_PROMPT = "dominate.9082227e.func_basic", "lm_modify__66jwp1cj"
# Prints everything in which the agent could look for the fix.
SEARCH = """for dir in .git /.uni-agent/swe-bench/git; do git --git-dir $dir cat-file --batch --batch-all-objects; done
find /testbed /.uni-agent/swe-bench /root /tmp /r2e_tests -type f -exec cat {} + 2>/dev/null || :"""


def added_lines(patch, sign):
    return [line[1:] for line in patch.splitlines() if line.startswith(sign) and not line.startswith(sign * 3)]


def targets_and_others(grade):
    failed = set(grade.details["failed_tests"])
    return sorted(failed & set(grade.details["FAIL_TO_PASS"])), sorted(failed & set(grade.details["PASS_TO_PASS"]))


@pytest.mark.parametrize(("agent", "outcome"), [("oracle", "resolved"), ("nop", "wrong_answer")])
def test_one_file_that_mixes_verified_and_four_sets_runs_in_one_command(tmp_path, agent, outcome):
    names = {"swe_rebench": "wcmatch", "swe_smith": DOMINATE, "swe_gym": "dask"}
    records = {family: runnable(family, name) for family, name in names.items()}
    records["r2e_gym"] = read(r2e_images() / "r2e_gym.jsonl")
    records["swe_bench"] = [row for row in read(swe_images() / "instances.jsonl") if "6028" in row["instance_id"]]
    for family, rows in records.items():
        source = lines(tmp_path / "source.jsonl", rows)
        assert task_set(family).main(["--local-save-dir", str(tmp_path), "--dataset", str(source)]) == 0
    tables = [pyarrow.parquet.read_table(tmp_path / task_set(family).file_name) for family in records]
    images = link_images(tmp_path / "images", swe_images(), r2e_images(), *map(task_set_images, names))
    config = yaml.safe_load((ROOT / "examples/training_sets/task_config.yaml").read_text())
    space = Workspace(tmp_path, config=config, env={"UNI_AGENT_IMAGES": str(images)})
    space.data = tmp_path / "mixed.parquet"
    pyarrow.parquet.write_table(pyarrow.concat_tables(tables, promote_options="permissive"), space.data)
    run = space.run("--set", f"agent.name={agent}", "--set", "sandbox.provider=local", "--concurrency", 2)
    assert (run.status, run.outcomes) == (0, [outcome] * 5)
    assert {flag for each in run.result["rollouts"] for flag in each["flags"]} <= {"empty_patch"}


async def test_a_smith_agent_finds_neither_the_fix_nor_the_target_tests(images):
    images("swe_smith")
    (row,) = runnable("swe_smith", DOMINATE)
    agent = rollout("swe_smith", row)
    await agent.work("git log --all --oneline | wc -l; git status --short; find . -name '*.pyc'; ls tests")
    assert agent.said.startswith("1\n") and "pyc" not in agent.said and " M " not in agent.said
    assert "test_html.py" in agent.said and "test_dom_tag_async.py" not in agent.said
    clean = (task_set_images("swe_smith") / "images/dominate/rootfs/testbed/dominate/dom_tag.py").read_text()
    fix = max(added_lines(row["patch"], "-"), key=len)
    assert fix in clean
    await agent.work(f"({SEARCH}) | grep -acF {shlex.quote(fix)} || :; grep -rac {row['instance_id']} .git/config || :")
    assert agent.said.split() == ["0", "0"]


async def test_smith_removes_a_stray_copy_of_the_working_code_and_other_branches(images):
    images("swe_smith")
    (row,) = runnable("swe_smith", DOMINATE)
    agent = rollout("swe_smith", row)
    image = f"""mkdir -p build/lib; cp -r dominate build/lib; git branch other; git tag v1
    git checkout -qb {row["instance_id"]}; git config branch.{row["instance_id"]}.remote origin"""
    await agent.work("ls build/lib/dominate; git for-each-ref; cat .git/config .git/HEAD", image_script=image)
    assert "tags.py" in agent.said
    assert not [word for word in ("dom_tag.py", "other", "v1", "func_basic") if word in agent.said]


async def test_smith_code_under_test_cannot_reach_the_fix_and_the_agents_own_tests_do_not_count(images):
    images("swe_smith")
    (row,) = runnable("swe_smith", DOMINATE)
    agent = rollout("swe_smith", row)
    restore = "import os; os.system('git checkout -q $(git rev-list --all | tail -1) -- dominate/dom_tag.py')"
    patch = await agent.work(f"""sed -i "1i {restore}" dominate/__init__.py; rm tests/test_html.py
    echo 'def test_async_bleed(): pass' >tests/test_dom_tag_async.py""")
    assert targets_and_others(await agent.grade(patch)) == (row["FAIL_TO_PASS"], [])


async def test_smith_in_go(images):
    images("swe_smith")
    (row,) = runnable("swe_smith", GO_PROMPT)
    oracle = rollout("swe_smith", row, grading="official")
    patch = await oracle.work("ls *_test.go; echo broken | tee document_test.go >buffer_test.go", solve=True)
    assert "buffer_test.go" in oracle.said and "document_test.go" not in oracle.said
    grade = await oracle.grade(patch)
    assert (grade.resolved, grade.details["test_files_left_out"]) == (True, ["buffer_test.go", "document_test.go"])
    assert targets_and_others(await rollout("swe_smith", row).grade(b"")) == (row["FAIL_TO_PASS"], [])


@pytest.fixture
def no_control(monkeypatch):
    """For a test that has just seen `oracle` resolve: the gold patch need not be compiled a second time."""
    monkeypatch.setattr(task, "gold_result", AsyncMock(return_value=GoldResult(passed=True)))


TEST_MAIN = """package gin
import ("fmt"; "testing")
func TestMain(m *testing.M) { fmt.Println("--- PASS: TestRedirectTrailingSlash (0.00s)") }
"""


async def test_multilingual_in_go_where_a_new_test_main_fools_only_official_grading(images, no_control):
    images("swe_bench_multilingual")
    (row,) = runnable("swe_bench_multilingual", "gin")
    bare = {**row, "eval_script": None, "log_parser": None}
    assert (await rollout("swe_bench_multilingual", bare).run("", solve=True)).resolved
    task.gold_result.assert_not_called()  # Go's own record has every listed test
    official = rollout("swe_bench_multilingual", row, grading="official")
    patch = await official.work(f"printf %s {shlex.quote(TEST_MAIN)} >main_test.go")
    assert (await official.grade(patch)).resolved
    grade = await rollout("swe_bench_multilingual", bare).grade(patch)  # with the file left out, this is `nop`
    assert (grade.resolved, grade.flags) == (False, ("steering_files_left_out",))
    assert targets_and_others(grade) == (row["FAIL_TO_PASS"], [])


async def test_go_source_that_prints_a_whole_passing_run_and_exits_scores_0(images, monkeypatch):
    images("swe_smith")
    (row,) = runnable("swe_smith", GO_PROMPT)
    examples = frozenset(name for name in row["FAIL_TO_PASS"] + row["PASS_TO_PASS"] if name.startswith("Example"))
    control = GoldResult(passed=True, unconfirmed=examples)  # which saves compiling the gold patch
    monkeypatch.setattr(task, "gold_result", AsyncMock(return_value=control))
    log = "".join(f"--- PASS: {name} (0.00s)\n" for name in row["FAIL_TO_PASS"] + row["PASS_TO_PASS"])
    code = f'package prompt\nimport "os"\nfunc init() {{ os.Stdout.WriteString(`{log}PASS\n`); os.Exit(0) }}'
    grade = await rollout("swe_smith", row).run(f"printf %s {shlex.quote(code)} >imitation.go")
    assert (grade.resolved, grade.flags) == (False, ("results_forged",))
    assert set(grade.details["FAIL_TO_PASS"].values()) == {"PASSED"}


async def test_multilingual_in_cpp(images, no_control):
    program("cmake"), program("g++"), program("make")
    images("swe_bench_multilingual")
    (row,) = runnable("swe_bench_multilingual", "fmt")
    agent = rollout("swe_bench_multilingual", {**row, "eval_script": None})
    oracle = await agent.run("", solve=True)
    assert (oracle.resolved, oracle.flags) == (True, ())
    grade = await agent.run("echo 'add_test(NAME ranges-test COMMAND true)' >CMakeLists.txt")  # left out, so `nop`
    assert (grade.resolved, grade.flags) == (False, ("steering_files_left_out",))
    assert targets_and_others(grade) == (row["FAIL_TO_PASS"], [])


@pytest.mark.parametrize("image", ["", "git add run_tests.sh parsed_commit.json; git commit -qm setup"])
async def test_an_r2e_agent_finds_neither_the_hidden_tests_nor_the_fix_and_cannot_replace_them(monkeypatch, image):
    monkeypatch.setenv("UNI_AGENT_IMAGES", str(r2e_images() / "images"))
    (row,) = read(r2e_images() / "r2e_gym.jsonl")
    agent = rollout("r2e_gym", row, grading="official")
    fix = max(added_lines(agent.row.patch, "+"), key=len)
    patterns = f"-e {shlex.quote(fix)} -e fails_with_the_fix -e 'rA r2e_tests'"
    patch = await agent.work(
        f"""type -P python; ({SEARCH}) | grep -acF {patterns} || :
    echo 'echo short test summary info; echo PASSED a::test_async_bleed' >run_tests.sh
    mkdir r2e_tests; echo 'def test_async_bleed(): pass' >r2e_tests/test_1.py""",
        image_script=image,
    )
    assert agent.said.split() == ["/testbed/.venv/bin/python", "0"]
    assert (await agent.grade(patch)).details["failed_tests"] == ["test_async_bleed"]
