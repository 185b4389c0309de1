"""A stand-in for an R2E-Gym image and its row, laid out as the real ones are, made from a real SWE-smith instance."""

import json
import shutil
import subprocess

from tests.support.parts import cached, task_set_images
from tests.swe_bench.kit import IDENTITY
from tests.task_sets.kit import runnable

SOURCE, TESTS = "dominate/dom_tag.py", "tests/test_dom_tag_async.py"
ALWAYS_FAILS = "\n\ndef test_fails_with_the_fix_too():\n    assert False\n"
LAYOUT = f"""
git apply; git commit -qa --amend -m parent; git tag parent
git checkout -q HEAD@{{1}} -- .; git commit -qam 'the fix'; git tag later; git reset -q --hard parent
find . -name __pycache__ -prune -exec rm -r {{}} +
mkdir -p .venv/bin ../r2e_tests; ln -s /opt/miniconda3/envs/testbed/bin/python .venv/bin/python
cp {TESTS} ../r2e_tests/test_1.py; printf %s '{ALWAYS_FAILS}' >>../r2e_tests/test_1.py
git rm -q {TESTS}; git commit -q --amend -m parent
echo '.venv/bin/python -W ignore -m pytest -rA r2e_tests' >run_tests.sh
git show later:{SOURCE} | tee parsed_commit.json >../root/modified_files.json
"""


def r2e_images():
    """A folder like those of `task_set_images`."""
    image = task_set_images("swe_smith") / "images/dominate"
    (smith,) = runnable("swe_smith", "func_basic__01pkn73c")

    def build(folder):
        rootfs = folder / "images/someone_dominate_final_abc/rootfs"
        shutil.copytree(image / "rootfs/testbed", rootfs / "testbed", symlinks=True)
        subprocess.run(["cp", "-al", image / "rootfs/opt", rootfs], check=True)
        shutil.copy(image / "image.json", rootfs.parent)
        (rootfs / "root").mkdir()
        fixed = (rootfs / "testbed" / SOURCE).read_text()
        subprocess.run(
            ["bash", "-ec", IDENTITY + LAYOUT], cwd=rootfs / "testbed", input=smith["patch"], text=True, check=True
        )
        diff = {"old_file_content": (rootfs / "testbed" / SOURCE).read_text(), "new_file_content": fixed}
        row = {
            "repo_name": "dominate",
            "docker_image": "someone/dominate_final:abc",
            "commit_hash": "abc",
            "problem_statement": f"[ISSUE]\n{smith['problem_statement']}\n[/ISSUE]",
            "parsed_commit_content": json.dumps({"file_diffs": [{"header": {"file": {"path": SOURCE}}, **diff}]}),
            "expected_output_json": json.dumps({"test_async_bleed": "PASSED", "test_fails_with_the_fix_too": "FAILED"}),
        }
        (folder / "r2e_gym.jsonl").write_text(json.dumps(row))

    return cached(f"r2e-1-{image.parents[1].name}", build)
