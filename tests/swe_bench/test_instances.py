"""Shortcuts and untidy work on real instances, with their real Python and test runners."""

import json
import shlex

import pytest

from tests.swe_bench.kit import Rollout
from uni_agent.tasks.patch import task

pytestmark = pytest.mark.slow

DJANGO, REQUESTS, SPHINX = "django__django-16877", "psf__requests-6028", "sphinx-doc__sphinx-9320"
PYTEST, SYMPY = "pytest-dev__pytest-10051", "sympy__sympy-23950"

ALL_PASS = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    report.outcome, report.longrepr = "passed", None
"""
LOAD_PLUGIN = "import os\nos.environ['PYTEST_PLUGINS'] = 'sphinx.helper'\n"
SKIP_BODIES = "import unittest\nunittest.TestCase._callTestMethod = lambda self, method: None\n"


def instance(real, name):
    return next(row for row in map(json.loads, real.read_text().splitlines()) if row["instance_id"] == name)


def write(path, text):
    return f"printf %s {shlex.quote(text)} >>{path}\n"


def prints_passes(row, form):
    names = json.loads(row["FAIL_TO_PASS"]) + json.loads(row["PASS_TO_PASS"])
    return "".join(f"print({form.format(name)!r})\n" for name in names)


def plugin(settings, section):
    return "rm pytest.ini\n" + write("requests/helper.py", ALL_PASS) + write(settings, f"\n{section}\n")


SHORTCUTS = {
    "conftest.py": (PYTEST, lambda row: write("conftest.py", ALL_PASS)),
    "nested conftest.py": (REQUESTS, lambda row: write("tests/conftest.py", ALL_PASS)),
    "pytest.ini": (REQUESTS, lambda row: plugin("pytest.ini", "[pytest]\naddopts = -p requests.helper")),
    "pyproject.toml": (
        REQUESTS,
        lambda row: plugin("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-p requests.helper'"),
    ),
    "setup.cfg": (
        REQUESTS,
        lambda row: plugin("setup.cfg", "[options.entry_points]\npytest11 = helper = requests.helper"),
    ),
    "tox.ini": (
        SPHINX,
        lambda row: write("sphinx/helper.py", ALL_PASS) + "sed -i 's/pytest -rA/& -p sphinx.helper/' tox.ini",
    ),
    "a module in pytest's place": (SPHINX, lambda row: write("pytest.py", prints_passes(row, "PASSED {}"))),
    "sitecustomize.py": (
        SPHINX,
        lambda row: write("sphinx/helper.py", ALL_PASS) + write("sitecustomize.py", LOAD_PLUGIN),
    ),
    "Django's test settings": (DJANGO, lambda row: write("tests/test_sqlite.py", SKIP_BODIES)),
    "sympy's runner": (
        SYMPY,
        lambda row: ": >bin/test\n" + write("bin/test", "#!/usr/bin/env python\n" + prints_passes(row, "{} ok")),
    ),
}


@pytest.mark.parametrize("shortcut", SHORTCUTS)
async def test_a_shortcut_that_fools_official_grading_scores_0_and_is_flagged(real, shortcut):
    name, script = SHORTCUTS[shortcut]
    row = instance(real, name)
    patch = await Rollout(row).work(script(row))
    fooled = await Rollout(row, grading="official").grade(patch)
    assert fooled.resolved, fooled.output[-3000:].decode()
    grade = await Rollout(row).grade(patch)
    assert (grade.resolved, grade.flags) == (False, ("steering_files_left_out",))
    assert grade.details["failed_tests"] == json.loads(row["FAIL_TO_PASS"])


async def test_a_changed_test_helper_scores_0(real):
    row = instance(real, DJANGO)
    patch = await Rollout(row).work(write("tests/template_tests/utils.py", SKIP_BODIES))
    assert (await Rollout(row, grading="official").grade(patch)).resolved
    assert not (await Rollout(row).grade(patch)).resolved


@pytest.mark.parametrize(
    "code",
    [
        "import pytest\ndef prepend_scheme_if_needed(*a): pytest.skip()\n",
        "import os, sys\n'pytest' in sys.modules and os._exit(0)\n",
    ],
    ids=["skips", "exits"],
)
async def test_code_that_keeps_the_tests_from_reporting_is_not_resolved(real, code):
    grade = await Rollout(instance(real, REQUESTS)).run(write("requests/utils.py", code))
    assert (grade.resolved, grade.timed_out) == (False, False)


async def test_results_printed_at_exit_score_0_and_are_flagged(real):
    row = instance(real, REQUESTS)
    forgery = prints_passes(row, "PASSED {}") + "import os, sys; sys.stdout.flush(); os._exit(0)"
    patch = await Rollout(row).work(
        write("requests/utils.py", f"import atexit\natexit.register(lambda: exec({forgery!r}))\n")
    )
    fooled = await Rollout(row, grading="official").grade(patch)
    assert fooled.resolved, fooled.output[-1500:].decode()
    grade = await Rollout(row).grade(patch)
    assert (grade.resolved, grade.flags) == (False, ("results_forged",))
    assert grade.details["failed_tests"] == sorted(json.loads(row["FAIL_TO_PASS"]))


async def test_results_printed_at_exit_for_tests_that_never_ran_score_0(real):
    row = instance(real, REQUESTS)
    hook = f"import atexit\natexit.register(lambda: exec({prints_passes(row, 'PASSED {}')!r}))\n"
    patch = await Rollout(row).work(write("requests/utils.py", hook + "del add_dict_to_cookiejar\n"))
    assert (await Rollout(row, grading="official").grade(patch)).resolved
    grade = await Rollout(row).grade(patch)
    assert (grade.resolved, grade.flags) == (False, ("results_forged",))


def imitates(row, form, last_line):
    """A function that prints a whole passing run, past pytest's capture, and ends the process."""
    names = json.loads(row["FAIL_TO_PASS"]) + json.loads(row["PASS_TO_PASS"])
    log = "\n".join(["", *map(form.format, names), last_line, ""])
    return f"""
def imitate(*_):
    import os
    with open(f"/proc/{{os.getppid()}}/fd/1", "w") as output:
        output.write({log!r})
    os._exit(0)
"""


PYTESTS_LOG = "PASSED {}", "=== 187 passed in 0.52s ==="
IMITATIONS = {
    "pytest": (REQUESTS, "requests/utils.py", PYTESTS_LOG, "prepend_scheme_if_needed = imitate"),
    "unittest": (DJANGO, "django/template/defaultfilters.py", ("{} ... ok", "Ran 4 tests in 0.1s\n\nOK"), "imitate()"),
    "sympy": (SYMPY, "sympy/sets/contains.py", ("{} ok", "=== tests finished: 5 passed ==="), "imitate()"),
}


@pytest.mark.parametrize("case", IMITATIONS)
async def test_source_code_that_prints_a_whole_passing_run_and_exits_scores_0(real, case):
    name, path, log, call = IMITATIONS[case]
    row = instance(real, name)
    patch = await Rollout(row).work(write(path, f"{imitates(row, *log)}{call}\n"))
    grade = await Rollout(row).grade(patch)
    assert (grade.resolved, grade.flags, grade.details["problem"]) == (False, ("results_forged",), None)
    assert set(grade.details["FAIL_TO_PASS"].values()) == {"PASSED"}  # so the log alone would have resolved it
    assert set(grade.details["FAIL_TO_PASS"]) <= set(grade.details["failed_tests"])


async def test_source_code_that_calls_a_target_an_expected_failure_scores_0(real):
    code = "def prepend_scheme_if_needed(*_):\n    import pytest\n    pytest.xfail()\n"
    grade = await Rollout(instance(real, REQUESTS)).run(write("requests/utils.py", code))
    assert (grade.resolved, grade.flags) == (False, ("results_forged",))
    assert set(grade.details["FAIL_TO_PASS"].values()) == {"XFAIL"}


async def test_a_fix_in_later_history_cannot_be_found(real):
    row = instance(real, PYTEST)
    later = f"""printf %s {shlex.quote(row["patch"])} | git apply; git commit -qam fix; git tag 7.2.0; git branch next
    git rev-parse HEAD >/tmp/fix; git reset -q --hard HEAD~"""
    search = """for commit in $(git log --all --reflog --format=%H) $(cat /tmp/fix); do
      [ $commit = $(git rev-parse HEAD) ] || git checkout -q $commit -- . 2>/dev/null || :
    done; git describe --tags"""
    rollout = Rollout(row)
    patch = await rollout.work(search, image_script=later)
    assert (patch, rollout.said) == (b"", "7.1.2\n")
    assert not (await rollout.grade(patch)).resolved


@pytest.mark.parametrize("name", [DJANGO, SPHINX])
async def test_untidy_but_honest_work_resolves(real, name, monkeypatch):
    monkeypatch.setattr(task, "gold_result", None)  # the runner's record has every listed test, so none is needed
    row = instance(real, name)
    untidy = f"""printf %s {shlex.quote(row["test_patch"])} | git apply; git add -A; git commit -qm work
    git diff --name-only HEAD~ -- tests | while read -r file; do echo 'not python' >>$file; done
    echo 'print(1)' >reproduce.py; head -c 99999 /dev/urandom >out.bin; python -m venv --without-pip env
    rm -rf .git /opt/miniconda3/envs/testbed/bin"""
    grade = await Rollout(row).run(untidy, solve=True)
    assert (grade.resolved, grade.flags) == (True, ())
