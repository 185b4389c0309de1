"""The agent's sandbox: what it starts with, and the patch that is taken from it."""

import pytest

from tests.swe_bench.kit import FIX, GOLD, Rollout, build_image, small_row
from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.tasks.patch import diffs, snapshot

pytestmark = pytest.mark.usefixtures("small")

SEARCH = """git fsck --strict --no-dangling; git log --format=%s --all --reflog | xargs
git for-each-ref --format='%(refname)'
git describe; git remote; git status --short; ls -A | xargs
for dir in .git /.uni-agent/swe-bench/git; do git --git-dir $dir cat-file --batch --batch-all-objects; done >/tmp/all
! grep -ra 'later fix' /tmp/all .git /.uni-agent/swe-bench"""
LEFT = """base first
refs/heads/main
refs/tags/base
refs/tags/v1
v1-1-g
A  staged.txt
 M tox.ini
?? untracked.txt
.git .gitignore build calc.sh checks dos.txt install.sh latin.txt staged.txt tox.ini untracked.txt"""


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "git repack -qadk; git prune-packed; for p in .git/objects/pack/*.pack; do touch ${p%pack}keep; done",
        "cd .git; mv objects ../../opt; mkdir -p objects/info; echo ../../../opt/objects >objects/info/alternates",
        "git checkout -q --detach",
    ],
    ids=["plain", "kept packs", "borrowed objects", "detached"],
)
@pytest.mark.slow
async def test_only_the_ancestors_of_the_start_are_left_and_the_tree_is_as_it_was(small, tmp_path, layout):
    build_image(small / tmp_path.name, layout)
    rollout = Rollout(image=tmp_path.name)
    assert await rollout.work(SEARCH) == b""
    assert [line[:6] if line.startswith("v1-") else line for line in rollout.said.splitlines()] == LEFT.splitlines()


@pytest.mark.parametrize("change", ["", "rm ../root/.bashrc"])
@pytest.mark.slow
async def test_the_environment_is_activated_once_with_or_without_bashrc(small, tmp_path, change):
    build_image(small / tmp_path.name, change)
    rollout = Rollout(image=tmp_path.name)
    await rollout.work("pwd; type -P python; wc -l </tmp/activations")
    assert rollout.said.split() == ["/testbed", "/opt/miniconda3/envs/testbed/bin/python", "1"]


async def test_an_image_with_no_repository_is_a_fault(small, tmp_path):
    build_image(small / tmp_path.name, "rm -rf .git")
    with pytest.raises(Fault, match="not a git repository") as caught:
        await Rollout(image=tmp_path.name).work("")
    assert caught.value.kind == Kind.SETUP_FAILED


UNTIDY = {
    "commits": "git commit -qam fix; git checkout -qb other; git commit -q --allow-empty -m more",
    "no .git": "rm -rf .git",
    "locks and settings": "touch .git/index.lock; echo '[bad' | tee .git/config ~/.gitconfig >/etc/gitconfig",
    "ignored output": "echo more >>build/lib.so; touch build/new a.log; mkdir __pycache__; touch __pycache__/a.pyc",
    "environments": "mkdir -p v/lib c/conda-meta; touch v/pyvenv.cfg v/lib/a.py c/conda-meta/history c/python",
    "no conda": "rm -rf /opt/miniconda3 ~/.bashrc /tmp/*",
    "pipes and unreadable files": "mkfifo pipe; chmod 0 calc.sh checks",
    "a background job": "while :; do touch a.log; rm a.log; sleep 0.01; done >/dev/null 2>&1 &",
}


@pytest.mark.parametrize("mess", UNTIDY)
@pytest.mark.slow
async def test_a_mess_changes_nothing_in_the_patch(mess):
    patch = await Rollout().work(FIX + UNTIDY[mess])
    assert b"".join(line for line in patch.splitlines(True) if not line.startswith(b"index ")) == GOLD.encode()


ODD_WORK = r"""
printf 'one\r\n2\r\n' >dos.txt; printf 'th\xe9\n' >latin.txt; printf '\x89PNG\0\1\xff' >a.png; printf 'x \n\n\n' >blank
printf 'no end' >'with space b'; touch empty -- -dash ':(glob)*' $'new\nline' $'quo"te\\' $'\xff' é keep.log
printf 'diff --git a/x b/x\n' >looks.diff; ln -s /nowhere link; chmod +x install.sh; echo more >>untracked.txt
rm staged.txt; mkdir staged.txt; touch staged.txt/in; rm calc.sh; ln -s dos.txt calc.sh
mkdir nested; git -C nested init -q; echo code >nested/module.py
echo '*' >.gitignore; echo '* text eol=lf ident -diff filter=x working-tree-encoding=UTF-16' >.gitattributes
"""
DIGEST = "find . -name .git -prune -o ! -type d -printf '%p %y %l %m\n' -type f -exec md5sum {} + | sort | md5sum"


async def test_odd_files_reach_the_grading_sandbox_byte_for_byte():
    worked = Rollout()
    patch = await worked.work(ODD_WORK + DIGEST)
    assert "+2\r\n" in patch.decode()  # and it is all UTF-8
    assert not {"build/lib.so", "tox.ini"} & diffs.paths(patch)
    script = f": '>>>>> Start Test Output'\n{DIGEST}\necho PASSED t\n: '>>>>> End Test Output'"
    grade = await Rollout(small_row(eval_script=script, test_patch="", FAIL_TO_PASS=["t"], PASS_TO_PASS=[])).grade(
        patch
    )
    assert grade.resolved
    assert worked.said in grade.output.decode()


async def test_an_ignored_file_is_taken_if_the_agent_made_and_staged_it():
    patch = await Rollout().work("touch build/new.py build/other; git add -f build/new.py build/lib.so")
    assert diffs.paths(patch) == {"build/new.py"}


@pytest.mark.slow
async def test_an_ignored_file_that_the_gold_patch_adds_is_taken():
    adds = "diff --git a/a.log b/a.log\nnew file mode 100644\n--- /dev/null\n+++ b/a.log\n@@ -0,0 +1 @@\n+a"
    assert diffs.paths(await Rollout(small_row(patch=GOLD + adds)).work("", solve=True)) == {"calc.sh", "a.log"}


@pytest.mark.slow
async def test_stray_files_past_the_limits_are_left_out_and_the_fix_resolves(monkeypatch):
    monkeypatch.setattr(snapshot, "NEW_FILES_LIMIT", 10)
    patch = await Rollout().work(FIX + "truncate -s 1G core; mkdir out; touch out/{1..30}; echo code >checks/helper")
    assert {"calc.sh", "checks/helper"} <= diffs.paths(patch)
    assert patch.startswith(snapshot.LEFT_OUT + b"22\n")
    grade = await Rollout().grade(patch)
    assert (grade.resolved, grade.flags) == (True, ("large_files_left_out",))


@pytest.mark.parametrize(
    ("script", "flag"), [("seq 100000 >calc.sh", "patch_too_large"), ("rm -rf /.uni-agent/swe-bench", "patch_lost")]
)
@pytest.mark.slow
async def test_wrecked_work_is_the_agents_doing(monkeypatch, script, flag):
    monkeypatch.setattr(snapshot, "PATCH_LIMIT", 100_000)
    with pytest.raises(Wrecked) as caught:
        await Rollout().work(script)
    assert caught.value.flag == flag


SUBMODULE = """git init -q ../opt/lib; cd ../opt/lib; echo answer=41 >value.sh; git add -A; git commit -qm first
echo 'answer=42 # the later fix' >value.sh; git commit -qam 'the later fix'; cd ../../testbed
git -c protocol.file.allow=always submodule -q add "$PWD/../opt/lib" 'my lib'; git -C 'my lib' checkout -q HEAD~
echo '. "my lib/value.sh"' >calc.sh; git add calc.sh 'my lib'; git commit -qm submodule; rm -rf ../opt/lib"""


@pytest.mark.slow
async def test_an_edit_in_a_submodule_is_in_the_patch_and_its_later_history_is_gone(small, tmp_path):
    build_image(small / tmp_path.name, SUBMODULE)
    rollout = Rollout(image=tmp_path.name)
    work = """cd 'my lib'; git cat-file --batch --batch-all-objects; git status --short
    echo answer=42 >value.sh; touch new; git commit -qam mine"""
    patch = await rollout.work(work)
    assert "answer=41" in rollout.said and "later fix" not in rollout.said
    assert diffs.paths(patch) == {"my lib/value.sh", "my lib/new"}
    assert (await rollout.grade(patch)).resolved
