"""From a repository, an image and a test command to rows that `oracle` resolves and `nop` does not."""

import asyncio
import json
import subprocess

import pytest

from tests.support.parts import program, task_set_images
from tests.support.runs import Workspace
from tests.swe_bench.kit import IDENTITY, Rollout
from tests.task_sets.kit import read, runnable
from uni_agent.config.rows import task_of
from uni_agent.tasks.own_repo.preprocess import FILE_NAME, main
from uni_agent.tasks.own_repo.task import OwnRepoTask

pytestmark = pytest.mark.slow

HISTORY = r"""
git init -qb main calc; cd calc; mkdir tests
echo 'add() { echo $(($1 - $2)); }' >add.sh; echo '[ $(add 1 0) = 1 ]' >tests/zero.sh; echo false >tests/never.sh
git add -A; git commit -qm first; git tag first
echo 'add() { echo $(($1 + $2)); } # the later fix' >add.sh; echo '[ $(add 1 2) = 3 ]' >tests/sum.sh
git add -A; git commit -qm 'Addition subtracts' -m 'One plus two is not three.'; git tag sum
echo Hello >README; git add -A; git commit -qm 'Write a README'
echo 'twice() { add $1 $1; }' >twice.sh; echo '[ $(twice 2) = 4 ]' >tests/twice.sh
git add -A; git commit -qm 'Add twice'
git format-patch -q -1 sum -o ..; git diff first sum >../plain.diff
cd ..; for image in clone copy; do
  mkdir -p images/$image/rootfs/root; cp -r calc images/$image/rootfs/testbed
  echo 'export RESULT=PASSED' >images/$image/rootfs/root/.bashrc
done
cd images/copy/rootfs/testbed; rm -rf .git; git init -q; git add -A; git commit -qm copy
"""
TEST_CMD = "for f in *.sh; do . ./$f; done; for t in tests/*; do . $t && echo $RESULT $t || echo FAILED $t; done"


@pytest.fixture
def make(tmp_path, monkeypatch):
    program("bwrap")
    subprocess.run(["bash", "-ec", IDENTITY + HISTORY], cwd=tmp_path, check=True)
    monkeypatch.setenv("UNI_AGENT_IMAGES", str(tmp_path / "images"))
    monkeypatch.chdir(tmp_path)
    common = ["--local-save-dir", ".", "--repo", "calc", "--image", "clone", "--test-cmd", TEST_CMD]
    return lambda *flags: main([*common, *flags])


def written(folder):
    return [task_of(row)["metadata"] for row in read(folder / FILE_NAME)]


@pytest.mark.parametrize("image", ["clone", "copy"])
def test_commits_become_rows_that_oracle_resolves_and_nop_does_not(make, tmp_path, capsys, image):
    assert make("--image", image, "--commits", "first", "first..main") == 0
    assert set(capsys.readouterr().out.splitlines()[1:]) == {
        "Left out 1 row: it is the repository's first commit",
        "Left out 1 row: no test fails before the change and passes after it",
    }
    assert [(row["FAIL_TO_PASS"], row["PASS_TO_PASS"], row["problem_statement"]) for row in written(tmp_path)] == [
        ('["tests/sum.sh"]', '["tests/zero.sh"]', "Addition subtracts\n\nOne plus two is not three."),
        ('["tests/twice.sh"]', '["tests/sum.sh","tests/zero.sh"]', "Add twice"),
    ]
    space = Workspace(tmp_path, config={"name": "own_repo"})
    space.data = tmp_path / FILE_NAME
    assert space.run("--set", "agent.name=oracle").outcomes == ["resolved"] * 2
    assert space.run("--set", "agent.name=nop").outcomes == ["wrong_answer"] * 2


@pytest.mark.parametrize("image", ["clone", "copy"])
def test_the_agent_cannot_find_the_later_commits_of_the_image(make, tmp_path, image):
    assert make("--image", image, "--commits", "sum", "--repeats", "1") == 0
    agent = Rollout(written(tmp_path)[0], image, OwnRepoTask)
    asyncio.run(agent.work("git cat-file --batch --batch-all-objects; grep -ra '' . /.uni-agent/swe-bench"))
    assert "$1 - $2" in agent.said and "later fix" not in agent.said and "add 1 2" not in agent.said


def test_a_real_project_with_pytest(images, tmp_path):
    """The image holds the finished code, as one that is built from the newest commit does."""
    images("swe_smith")
    (bug,) = runnable("swe_smith", "func_basic__01pkn73c")
    history = f"""git clone -q {task_set_images("swe_smith")}/images/dominate/rootfs/testbed dominate; cd dominate
    git apply; git rm -q tests/test_dom_tag_async.py; git commit -qam before; git revert --no-edit HEAD"""
    subprocess.run(["bash", "-ec", f"{IDENTITY}; {history}"], cwd=tmp_path, input=bug["patch"], text=True, check=True)
    flags = ["--repo", str(tmp_path / "dominate"), "--image", "dominate", "--test-cmd", "pytest -rA {files}"]
    assert main([*flags, "--commits", "HEAD", "--local-save-dir", str(tmp_path)]) == 0
    (row,) = written(tmp_path)
    assert json.loads(row["FAIL_TO_PASS"]) == bug["FAIL_TO_PASS"]
    assert asyncio.run(Rollout(row, "dominate", OwnRepoTask).run("", solve=True)).resolved


def test_patch_files_with_their_messages_or_with_statements(make, tmp_path):
    plain = tmp_path / "plain.diff"
    plain.write_text(plain.read_text(), "utf-16", newline="\r\n")  # as PowerShell saves it
    (tmp_path / "statements.json").write_text(json.dumps([{"change": "plain", "problem_statement": "Wrong sums."}]))
    patches = ["--patches", "0001-Addition-subtracts.patch", "plain.diff", "--base", "first"]
    assert make(*patches, "--statements", "statements.json", "--repeats", "1") == 0
    assert [(row["instance_id"], row["problem_statement"], row["FAIL_TO_PASS"]) for row in written(tmp_path)] == [
        ("calc__0001-Addition-subtracts", "Addition subtracts\n\nOne plus two is not three.", '["tests/sum.sh"]'),
        ("calc__plain", "Wrong sums.", '["tests/sum.sh"]'),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --commits or --patches"),
        ("--commits nothing", "git cannot read calc"),
        ("--commits sum --repo /nowhere", "git cannot read /nowhere"),
        ("--commits sum --image absent", "absent"),
        ("--commits sum --provider dokcer", "Did you mean 'docker'"),
        ("--commits sum --test-cmd true", "the test runner reported no test"),
        ("--patches calc/README", "is not a patch"),
        ("--patches plain.diff --base first", "Give one with --statements"),
        ("--patches 0001-Addition-subtracts.patch", "it cannot be tested"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(make, tmp_path, capsys, flags, message):
    assert make(*flags.split()) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / FILE_NAME).exists()
