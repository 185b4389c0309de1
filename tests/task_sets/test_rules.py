"""Rules of the shared core that only the newer families use, on the small repository."""

import pytest

from tests.swe_bench.conftest import small, small_images  # noqa: F401
from tests.swe_bench.kit import FIX, GOLD, Rollout, small_row
from uni_agent.tasks import load_task
from uni_agent.tasks.patch.diffs import Section
from uni_agent.tasks.patch.log import END, START
from uni_agent.tasks.patch.metadata import swebench_image
from uni_agent.tasks.patch.steering import LANGUAGES, select

STEERING = {
    "go": ("go.mod go.work vendor/a/b.go", "a/b_test.go a/testdata/x", "a/b.go testing.go"),
    "rust": (
        "a/Cargo.toml build.rs .cargo/config.toml rust-toolchain.toml",
        "a/tests/b.rs src/tests.rs",
        "src/test.rs",
    ),
    "java": (
        "a/pom.xml .mvn/x gradlew a/build.gradle buildSrc/A.java build.xml",
        "a/src/test/A.java",
        "src/spec/A.java",
    ),
    "javascript": (
        "package.json jest.config.js .mocharc.yml .babelrc node_modules/a",
        "a/__tests__/b a.snap",
        "src/a.js",
    ),
    "php": ("phpunit.xml.dist composer.json vendor/autoload.php", "tests/A.php", "src/Testing/A.php"),
    "ruby": (".rspec spec/spec_helper.rb test/helper.rb Gemfile a.gemspec", "spec/a_spec.rb", "lib/a.rb"),
    "c": ("src/Makefile configure.ac CMakeLists.txt a.cmake runtest tools/ci.sh", "tests/a.tcl", "src/a.c py/a.py"),
    "python": ("conftest.py pytest.py .venv/lib/a.py", "test/a.py Tests/a.py test_a.py", "a/testing/b.py a/b.py"),
}


@pytest.mark.parametrize("language", STEERING)
def test_what_strict_grading_leaves_out_in_each_language(language):
    expected = [group.split() for group in STEERING[language]]
    patch = "".join(f"diff --git a/{p} b/{p}\nnew file mode 100644\n" for group in expected for p in group).encode()
    selection = select(patch, set(), LANGUAGES[language])
    assert [selection.steering, selection.tests, [part.path for part in selection.kept]] == expected
    assert len(select(patch, set(), LANGUAGES[language], gold=patch).kept) == sum(map(len, expected))
    assert not LANGUAGES[language].steers(Section("README.md", None, b""))


def multilingual(script, **changes):
    row = small_row(eval_script=script, log_parser="parse_log_pytest", test_patch="", **changes)
    return lambda **options: Rollout(row, swebench_image("small"), load_task("swe_bench_multilingual"), **options)


@pytest.mark.slow
@pytest.mark.usefixtures("small")
async def test_a_patch_that_breaks_the_build_does_not_pass_on_old_binaries():
    script = f"bash calc.sh\nbash -c 'exit 1'\n: '{START}'\necho PASSED a\n: '{END}'"
    make = multilingual(script, FAIL_TO_PASS=["a"], PASS_TO_PASS=[])
    patch = await make().work("echo 'syntax error (' >calc.sh")
    assert (await make(grading="official").grade(patch)).resolved
    grade = await make().grade(patch)
    assert (grade.resolved, grade.details["problem"]) == (False, "the build failed at `bash calc.sh`")
    assert (await make().grade(GOLD.encode())).resolved  # the step that fails for the gold patch too does not count


@pytest.mark.slow
@pytest.mark.usefixtures("small")
async def test_doing_nothing_does_not_resolve_an_instance_that_has_no_target_test():
    make = multilingual(f": '{START}'\necho PASSED a\n: '{END}'", FAIL_TO_PASS=[], PASS_TO_PASS=["a"])
    assert (await make(grading="official").grade(b"")).resolved
    assert not (await make().grade(b"")).resolved
    grade = await make().run(FIX)
    assert (grade.resolved, grade.flags) == (True, ("no_target_tests",))


@pytest.mark.slow
@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("always", [True, False])
async def test_an_unexplained_exit_status_counts_against_a_patch_unless_the_gold_patch_has_it_too(always):
    row = small_row(test_cmd="fails() { pytest $@; %s; }; fails -rA" % ("false" if always else "! grep -q odd calc.sh"))
    make = lambda **options: Rollout(row, swebench_image("small"), load_task("swe_rebench"), **options)  # noqa: E731
    patch = await make().work(FIX + "echo '# odd' >>calc.sh")
    assert (await make(grading="official").grade(patch)).resolved
    assert (await make().grade(patch)).resolved == always
