"""SWE-smith: the image holds working code, the row's `patch` puts a bug in, and the fix is that patch reversed.

commands.json holds each repository's test command and parser. scripts/derive-task-tables writes it.
"""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import orjson
from pydantic import Field, model_validator

from uni_agent.sandbox import SandboxSpec
from uni_agent.sandbox.quoting import quote
from uni_agent.schema import KeyProblem
from uni_agent.tasks.base import TaskMetadata
from uni_agent.tasks.patch import diffs, git, history, script
from uni_agent.tasks.patch.log import Rules
from uni_agent.tasks.patch.metadata import Patch, TestNames
from uni_agent.tasks.patch.spec import EvalSpec, Setup
from uni_agent.tasks.patch.steering import LANGUAGES
from uni_agent.tasks.patch.task import PatchTask
from uni_agent.tasks.swe_smith.parsers import PARSERS, strict_surefire
from uni_agent.tasks.swe_smith.products import remove_products


@dataclass(frozen=True)
class Profile:
    parser: str | None  # None if we do not have it
    test: str
    listed_only: bool = False  # the suite is large, so only the files of the listed tests are run

    @property
    def runs_old_binaries(self) -> bool:
        """Whether the tests can run what the image compiled from the working code, whatever a patch does.

        CTest and test programs build nothing, and `|| true` lets a build fail.
        """
        compiled = self.parser is not None and PARSERS[self.parser].language == "c"
        return compiled and (
            "|| true" in self.test or not re.search(r"\b(make check|bazel test|meson test)\b", self.test)
        )


# For a repository that is newer than the table, by the kind of file that the bug is in.
_USUAL = {
    ".py": Profile("pytest", "; ".join([*script.CONDA, "pytest --disable-warnings --color=no --tb=no --verbose"])),
    ".go": Profile("go", "go test -v ./..."),
}

# The Gradle commands print every report that they find, even if the build fails.
_REMOVE_REPORTS = "git ls-files -z --others -- ':(glob)**/TEST-*.xml' | xargs -0r rm -f --"


@functools.cache
def _table() -> dict[str, Profile]:
    entries = orjson.loads(Path(__file__).with_name("commands.json").read_bytes())
    return {name.lower(): Profile(**entry) for name, entry in entries.items()}


def profile_of(repo: str, patch: str) -> Profile | None:
    """How a repository is tested, or None if we cannot test it."""
    profile = _table().get(repo.rpartition("/")[2].lower())
    if profile is None:
        suffixes = {posixpath.splitext(path)[1] for path in diffs.paths(diffs.from_row(patch))}
        profile = next((usual for suffix, usual in _USUAL.items() if suffix in suffixes), None)
    return profile if profile and profile.parser else None


class SmithMetadata(TaskMetadata):
    repo: str
    patch: Patch = Field(min_length=1)
    FAIL_TO_PASS: TestNames
    PASS_TO_PASS: TestNames

    @model_validator(mode="after")
    def _can_be_tested(self) -> Self:
        if not profile_of(self.repo, self.patch):
            raise ValueError(f"no test command or log parser is known for the repo '{self.repo}'. Remove the row.")
        return self


class SmithTask(PatchTask[SmithMetadata]):
    Config = SmithMetadata

    def default_image(self) -> str:
        return "jyangballin/swesmith.x86_64." + self.metadata.repo.rpartition("/")[2].replace("__", "_1776_").lower()

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        profile = profile_of(self.metadata.repo, self.metadata.patch)
        if profile and profile.runs_old_binaries and self.options.grading == "strict":
            problem = f"is '{self.metadata.repo}', whose tests can pass without building the patch. Remove the row."
            raise KeyProblem("metadata.repo", problem)
        return super().sandbox_spec(spec)

    def eval_spec(self) -> EvalSpec:
        row, bug = self.metadata, diffs.from_row(self.metadata.patch)
        profile = profile_of(row.repo, row.patch)
        assert profile and profile.parser
        log_format = PARSERS[profile.parser]
        if profile.parser == "surefire" and self.options.grading == "strict":
            log_format = strict_surefire(set(row.FAIL_TO_PASS), set(row.PASS_TO_PASS))
        listed, source = [*row.FAIL_TO_PASS, *row.PASS_TO_PASS], diffs.paths(bug)
        python, go = log_format.language == "python", log_format.language == "go"
        targets = _python_test_files(profile, row.FAIL_TO_PASS) - source if python else set()
        print_targets = _go_test_files(row.FAIL_TO_PASS, source) if go else _print(targets, only=".py")
        hide = f"{print_targets} | xargs -0r rm -f --\n{remove_products(bug)}"
        old_reports = _REMOVE_REPORTS if profile.parser == "junit_xml" and self.options.grading == "strict" else ""
        return EvalSpec(
            script=script.with_markers([*script.ENTER, old_reports], _test_command(profile, listed)),
            log_format=log_format,
            fail_to_pass=row.FAIL_TO_PASS,
            pass_to_pass=row.PASS_TO_PASS,
            steering=LANGUAGES[log_format.language],
            rules=Rules(skipped_target_passes=True),
            gold=bug,
            gold_reversed=True,
            protected=frozenset(_python_test_files(profile, listed) - source if python else ()),
            find_protected=_go_test_files(listed, source) if go else "",
            setup=Setup(_add_bug(bug), bug, hide=hide, new_history=True),
            activate=script.CONDA_FOR_AGENT if python else "",
        )


def _test_command(profile: Profile, listed: list[str]) -> str:
    if profile.parser == "mypy":  # its command ends in -k
        return script.command(profile.test, [" or ".join(sorted({name.rpartition("::")[2] for name in listed}))])
    return script.command(profile.test, sorted(_python_files(profile, listed)) if profile.listed_only else [])


def _python_files(profile: Profile, tests: Iterable[str]) -> set[str]:
    if profile.parser == "unittest":
        return {"test.py"}
    if profile.parser == "tornado":  # such as `test_a (tornado.test.web_test.Class)`
        modules = (re.search(r"\s\(([\w.]+?_test)\.", name) for name in tests)
        return {module[1].replace(".", "/") + ".py" for module in modules if module}
    paths = {name.partition("::")[0].removeprefix("../dev/") for name in tests}  # mido's root folder is /dev
    return {path for path in paths if not {"", "..", ".git"} & set(path.split("/"))}


def _python_test_files(profile: Profile, tests: Iterable[str]) -> set[str]:
    """Doctests are listed under their module, which is source code: it must be neither hidden nor restored."""
    is_test = LANGUAGES["python"].tests.search
    return {path for path in _python_files(profile, tests) if is_test(path) or not path.endswith((".py", ".pyx"))}


def _print(paths: Iterable[str], only: str = "") -> str:
    words = [quote(diffs.printable(path)) for path in sorted(paths) if path.endswith(only)]
    return "printf '%s\\0' " + " ".join(words) if words else ":"


def _go_test_files(tests: Iterable[str], source: set[str]) -> str:
    """A command that prints the files which define these tests. Go's test names do not tell their files."""
    functions = {f"func {name.partition('/')[0]}(" for name in tests}
    patterns = f"<({_print(functions)} | tr '\\0' '\\n')"
    files = "git ls-files -z '*_test.go'" + "".join(f" {quote(':!' + diffs.printable(path))}" for path in source)
    return f"{{ cat {patterns} >$own/names; {files} | xargs -0r grep -lZFf $own/names -- || :; rm $own/names; }}"


def _add_bug(bug: bytes) -> str:
    """A script that applies the bug, and removes the copies and build products of the files as they were."""
    parts = diffs.sections(bug)
    changed = [quote("./" + diffs.printable(part.source)) for part in parts if part.source]
    added = [quote(diffs.printable(part.path)) for part in parts if part.path != part.source]
    return rf"""
git ls-files -z --others >$own/untracked
for file in {" ".join(changed)}; do
  name=${{file##*/}}; stem=${{name%.*}}
  while IFS= read -rd '' other; do
    case ${{other##*/}} in
      "$name") if [ -s "$file" ] && [ ! -L "$other" ] && cmp -s "$file" "./$other"; then rm -f -- "$other"; fi ;;
      "$stem".class | "$stem"\$*.class | "$stem".o | "$name".o) rm -f -- "$other" ;;
    esac
  done < <(grep -zF -- "$stem" $own/untracked)
done
rm $own/untracked
{git.apply_with_fuzz()}
{f"git --literal-pathspecs add -f -- {' '.join(added)}" if added else ""}
{history.REMOVE_BYTECODE}"""
