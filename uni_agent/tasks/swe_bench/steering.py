"""Choose which files of the agent's patch are graded. A steering file is one that changes how the tests run."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field

from uni_agent.tasks.swe_bench import diffs
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata

# What a test runner, an installer or Python itself loads unasked, in any folder.
_LOADED = re.compile(
    r"""(^|/)(
        (conftest|sitecustomize|usercustomize|toxfile)(\.[^/]*)?
      | \.?pytest\.(ini|toml) | tox\.(ini|toml) | setup\.cfg | pyproject\.toml | \.coveragerc
      | [^/]*\.(pth|pyc|egg-link|egg-info|dist-info|egg)
    )(/|$)""",
    re.VERBOSE | re.IGNORECASE,
)
_RUNNERS = {
    "astropy/astropy": ("astropy/tests/plugins/", "astropy/tests/pytest_plugins.py"),
    "django/django": ("tests/runtests.py", "tests/test_sqlite", "django/test/runner.py"),
    "sphinx-doc/sphinx": ("sphinx/testing/fixtures.py",),
    "sympy/sympy": ("bin/test", "bin/get_sympy", "sympy/testing/runtests", "sympy/utilities/runtests"),
}
# A module in a folder on Python's path, where a new one can take the place of an installed one.
_TOP_MODULE = re.compile(r"(?:(?:bin|lib|src|tests|testing)/)?(\w+)(?:/__(?:init|main)__)?(?:\.py|(?:\.[^/]*)?\.so)?")
_TOOLS = "pytest _pytest py pluggy iniconfig packaging tox coverage pip setuptools pkg_resources wheel distutils imp"
_INSTALLED = sys.stdlib_module_names | set(_TOOLS.split())
_TEST_FOLDER = re.compile(r"(^|/)tests(/|$)|^testing(/|$)")


@dataclass
class Selection:
    kept: list[diffs.Section] = field(default_factory=list)
    steering: list[str] = field(default_factory=list)  # paths left out, which flag the rollout
    tests: list[str] = field(default_factory=list)  # paths left out because the benchmark's own tests are run


def steers(part: diffs.Section, repo: str) -> bool:
    if any(
        _LOADED.search(path) or path == "setup.py" or path.startswith(_RUNNERS.get(repo, ())) for path in part.paths
    ):
        return True
    module = _TOP_MODULE.fullmatch(part.path)
    return bool(module and part.path != part.source and (module[1] in _INSTALLED or module[1].startswith("pytest_")))


def select(patch: bytes, row: SweBenchMetadata, *, strict: bool) -> Selection:
    gold = diffs.paths(diffs.from_row(row.patch))
    hidden = diffs.paths(diffs.from_row(row.test_patch))
    selection = Selection()
    for part in diffs.sections(patch):
        suspect = strict and not part.paths <= gold
        if suspect and steers(part, row.repo):
            selection.steering.append(diffs.printable(part.path))
        elif any(_clashes(path, hidden) or (suspect and _TEST_FOLDER.search(path)) for path in part.paths):
            selection.tests.append(diffs.printable(part.path))
        else:
            selection.kept.append(part)
    return selection


def _clashes(path: str, others: set[str]) -> bool:
    """Whether it is one of them, a file where one needs a folder, or inside what must be a file."""
    return path in others or any(other.startswith(path + "/") or path.startswith(other + "/") for other in others)
