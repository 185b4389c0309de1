"""A small repository in a real sandbox, and a rollout on it as the runner makes one."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.parts import reference_env, shared
from uni_agent.sandbox import Sandbox, SandboxSpec
from uni_agent.tasks import TaskOptions
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.task import SweBenchTask

GOLD = "diff --git a/calc.sh b/calc.sh\n--- a/calc.sh\n+++ b/calc.sh\n@@ -1 +1 @@\n-answer=41\n+answer=42\n"
TEST_PATCH = """diff --git a/checks/new.sh b/checks/new.sh
new file mode 100644
--- /dev/null
+++ b/checks/new.sh
@@ -0,0 +1 @@
+[ $answer = 42 ]
diff --git a/checks/old.sh b/checks/old.sh
--- a/checks/old.sh
+++ b/checks/old.sh
@@ -1 +1 @@
-true
+[ $answer -gt 0 ]
"""
IDENTITY = 'git() { command git -c user.name=a -c user.email=a@example.invalid "$@"; }'
FIX = "echo answer=42 >calc.sh\n"

# The image's `python` and `pytest` are bash scripts, so that a rollout takes a fraction of a second.
# test_instances.py has the real ones.
IMAGE = r"""
bin=opt/miniconda3/envs/testbed/bin
mkdir -p $bin opt/miniconda3/bin root testbed/checks
echo "conda() { echo >>/tmp/activations; export PATH=/$bin:\$PATH; }" >opt/miniconda3/bin/activate
echo 'source /opt/miniconda3/bin/activate; conda activate testbed' >root/.bashrc
printf '#!/bin/bash\n. ./install.sh\n' >$bin/python
cat >$bin/pytest <<'END'
#!/bin/bash
grep -q report tox.ini || exit 3
. ./calc.sh
for file in "${@:2}"; do if (. $file); then echo PASSED $file; else echo FAILED $file; status=1; fi; done
exit $status
END
chmod +x $bin/*
cd testbed
git init -qb main
echo answer=41 >calc.sh; echo true | tee checks/old.sh >install.sh; echo '[tox]' >tox.ini
printf 'one\r\ntwo\r\n' >dos.txt; printf 'caf\xe9\n' >latin.txt; printf 'build/\n*.log\n!keep.log\n' >.gitignore
git add -A; git commit -qm first; git tag -am release v1
git commit -q --allow-empty -m base; git tag base
echo 'answer=42 # the later fix' >calc.sh; git commit -qam 'the later fix'
git tag -am 'the later fix' v2; git branch later; git update-ref refs/remotes/origin/main HEAD
git remote add origin /nowhere; git notes add -m 'the later fix' base; git gc -q
echo '# the later fix, stashed' >>calc.sh; git stash -q; git reset -q --hard base
echo 'the later fix, loose' | git hash-object -w --stdin >/dev/null
git replace v1^{} later; git commit-graph write --reachable 2>/dev/null
echo report >>tox.ini; echo made >untracked.txt; echo staged >staged.txt; git add staged.txt
mkdir build; echo built >build/lib.so
"""


def build_image(folder, afterwards=""):
    (folder / "rootfs").mkdir(parents=True)
    env = {"PATH": "/usr/bin:/bin", "HOME": str(folder)}
    subprocess.run(["bash", "-ec", IDENTITY + IMAGE + afterwards], cwd=folder / "rootfs", env=env, check=True)


def small_row(**changes):
    return {
        "instance_id": "small",
        "repo": "pallets/flask",
        "version": "2.3",
        "base_commit": "base",
        "problem_statement": "The answer is {wrong}.",
        "patch": GOLD,
        "test_patch": TEST_PATCH,
        "FAIL_TO_PASS": '["checks/new.sh"]',
        "PASS_TO_PASS": ["checks/old.sh"],
        **changes,
    }


def spec_of(row):
    return SweBenchTask(SweBenchMetadata.model_validate(row), TaskOptions()).tests


class Rollout:
    def __init__(self, row=None, image=None, family=SweBenchTask, **options):
        self.family = family
        self.row = family.Config.model_validate(row or small_row())
        self.options = TaskOptions(**options)
        self.spec = self.task().sandbox_spec(SandboxSpec(image=image))

    def task(self):
        return self.family(self.row, self.options)

    async def work(self, script, solve=False, image_script=""):
        """The patch of an agent that runs `script`. `image_script` runs first, as if it were part of the image."""
        task = self.task()
        async with Sandbox(self.spec) as sandbox:
            assert not image_script or (await sandbox.exec(f"{IDENTITY}; set -e\n{image_script}")).ok
            await task.prepare(sandbox)
            if solve:
                await task.solve(sandbox)
            done = await sandbox.exec(f"{sandbox.agent_prelude()}{IDENTITY}; set -e\n{script}")
            assert done.ok, done.text
            self.said = done.text
            return await task.take_patch(sandbox)

    async def grade(self, patch):
        async with Sandbox(self.spec) as sandbox:
            return await self.task().grade(sandbox, patch)

    async def run(self, script, solve=False):
        return await self.grade(await self.work(script, solve))


def verified(name="verified.parquet"):
    import pyarrow.parquet

    return pyarrow.parquet.read_table(shared(f"swe-bench/{name}")).to_pylist()


def official(version, question, cases, smith=False):
    python = reference_env(f"swebench=={version}", "unidiff", *["swesmith==0.0.9"] * smith, no_deps=True)
    command = [python, "-I", Path(__file__).with_name("reference.py"), question]
    done = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def preprocess(*arguments, **kwargs):
    command = [sys.executable, "-m", "uni_agent.tasks.swe_bench.preprocess", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **kwargs)
