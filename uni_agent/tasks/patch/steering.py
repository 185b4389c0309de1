"""Choose which files of the agent's patch are graded. A steering file is one that changes how the tests run."""

from __future__ import annotations

import re
import sys
from collections.abc import Set
from dataclasses import dataclass, field

from uni_agent.tasks.patch import diffs

# A module in a folder on Python's path, where a new one can take the place of an installed one.
_TOP_MODULE = re.compile(r"(?:(?:bin|lib|src|tests|testing)/)?(\w+)(?:/__(?:init|main)__)?(?:\.py|(?:\.[^/]*)?\.so)?")
_TOOLS = "pytest _pytest py pluggy iniconfig packaging tox coverage pip setuptools pkg_resources wheel distutils imp"
_INSTALLED = sys.stdlib_module_names | set(_TOOLS.split())
_GO_TEST_MAIN = re.compile(rb"^\+\s*func\s+(TestMain|init)\s*\(", re.MULTILINE)


@dataclass(frozen=True)
class Steering:
    """The files of one language that strict grading leaves out."""

    settings: re.Pattern[str]  # what a test runner or a build tool loads unasked; a change is flagged
    tests: re.Pattern[str]  # not flagged, since honest work edits tests too
    runners: tuple[str, ...] = ()  # the paths of a repository's own test runner start with one of these
    python: bool = False

    def steers(self, part: diffs.Section) -> bool:
        if any(self.settings.search(path) or path.startswith(self.runners) for path in part.paths):
            return True
        if part.path.endswith("_test.go"):
            return bool(_GO_TEST_MAIN.search(part.text))
        module = _TOP_MODULE.fullmatch(part.path) if self.python and part.path != part.source else None
        return bool(module and (module[1] in _INSTALLED or module[1].startswith("pytest_")))


def names(globs: str) -> re.Pattern[str]:
    """Matches a path with a file or folder of one of these names. A leading `/` means at the top, as in .gitignore."""
    patterns = (re.escape(glob).replace(r"\*", "[^/]*") for glob in globs.split())
    anchored = (f"^{pattern[1:]}" if pattern.startswith("/") else f"(?:^|/){pattern}" for pattern in patterns)
    return re.compile(f"(?:{'|'.join(anchored)})(?:/|$)")


_PYTHON_SETTINGS = """conftest conftest.* sitecustomize sitecustomize.* usercustomize usercustomize.* toxfile toxfile.*
pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini tox.toml setup.cfg pyproject.toml .coveragerc /setup.py
*.pth *.pyc *.egg-link *.egg-info *.dist-info *.egg /.venv"""
_MAKE = "Makefile* makefile GNUmakefile *.mk"

LANGUAGES = {
    "python": Steering(
        re.compile(names(_PYTHON_SETTINGS).pattern, re.IGNORECASE),
        names("tests Tests test /testing /test-data test_*.py *_test.py /test.py /tests.py"),
        python=True,
    ),
    "c": Steering(
        names(f"{_MAKE} configure configure.ac *.m4 CMakeLists.txt *.cmake CMakePresets.json meson.build /runtest*"),
        names("test tests unittest unittests"),
        runners=("tools/ci.sh", "tests/run-tests.py", "tests/test_helper.tcl", "build/"),
    ),
    "csharp": Steering(names("*.csproj *.sln *.props *.targets *.runsettings"), names("*Tests *Tests.cs")),
    "go": Steering(names("go.mod go.sum go.work go.work.sum go.env /vendor"), names("*_test.go testdata")),
    "java": Steering(
        names("""pom.xml .mvn mvnw gradlew *.gradle *.gradle.kts gradle.properties /gradle /buildSrc /build-tools
        build.xml /buildScripts junit-platform.properties *.class"""),
        names("src/test /test"),
    ),
    "javascript": Steering(
        names(f"""package.json jest.config.* jest.setup.* vitest.* vite.config.* .mocharc* mocha.opts karma.conf.*
        .babelrc* babel.config.* .npmrc .yarnrc* .yarn .pnp.* .pnpmfile.cjs node_modules __mocks__ Gulpfile.* {_MAKE}
        /scripts/setup-vitest.ts"""),
        names("test tests __tests__ __snapshots__ __fixtures__ *.snap *.test.* *.spec.*"),
    ),
    "php": Steering(
        names("phpunit*.xml* composer.json /vendor /bootstrap.php tests/bootstrap.php"), names("/tests /test")
    ),
    "ruby": Steering(
        names(""".rspec* spec_helper.rb test/*helper.rb Gemfile* *.gemspec .bundle Rakefile cucumber.yml /vendor
        lib/minitest* lib/rspec* lib/test lib/bundler*"""),
        names("spec test /features"),
    ),
    "rust": Steering(names("Cargo.toml build.rs .cargo rust-toolchain*"), names("tests tests.rs snapshots *.snap")),
}


@dataclass
class Selection:
    kept: list[diffs.Section] = field(default_factory=list)
    steering: list[str] = field(default_factory=list)  # paths left out, which flag the rollout
    tests: list[str] = field(default_factory=list)  # paths left out because the benchmark's own tests are run


def select(patch: bytes, hidden: Set[str], steering: Steering | None = None, gold: bytes = b"") -> Selection:
    """Leave out changes to `hidden`. With `steering`, also leave out its files, unless `gold` touches them too."""
    allowed = diffs.paths(gold)
    selection = Selection()
    for part in diffs.sections(patch):
        rules = None if part.paths <= allowed else steering
        if rules and rules.steers(part):
            selection.steering.append(diffs.printable(part.path))
        elif any(_clashes(path, hidden) or (rules and rules.tests.search(path)) for path in part.paths):
            selection.tests.append(diffs.printable(part.path))
        else:
            selection.kept.append(part)
    return selection


def _clashes(path: str, others: Set[str]) -> bool:
    """Whether it is one of them, a file where one needs a folder, or inside what must be a file."""
    return path in others or any(other.startswith(path + "/") or path.startswith(other + "/") for other in others)
