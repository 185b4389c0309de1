"""Evaluation scripts: the parts that families build theirs from, and the lines that let the output be judged."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from uni_agent.sandbox.quoting import quote
from uni_agent.tasks.patch import diffs
from uni_agent.tasks.patch.git import WORKDIR
from uni_agent.tasks.patch.log import COMMAND_FAILED, END, EXIT_CODE, START

CONDA = ("source /opt/miniconda3/bin/activate", "conda activate testbed")
CONDA_FOR_AGENT = f"[[ $(type -P python) == /opt/*/envs/testbed/* ]] || {{ {'; '.join(CONDA)}; }}"
ENTER = (f"cd {WORKDIR}", f"git config --global --add safe.directory {WORKDIR}")

_TEST_PATCH = '"${0%/*}/test.patch"'
_DATA_FILES = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_APPLIES_A_PATCH = re.compile(r"\bgit\b.*\s(apply|am)\b|\bpatch\s+[-<]")


def with_markers(before: Iterable[str], tests: str) -> str:
    return "\n".join([*filter(None, before), f": '{START}'", tests, f": '{END}'"]) + "\n"


def files_to_run(test_patch: bytes) -> list[str]:
    """Each file of `test_patch` that is not plain data."""
    return [diffs.printable(part.path) for part in diffs.sections(test_patch) if not part.path.endswith(_DATA_FILES)]


def command(runner: str, arguments: Iterable[str]) -> str:
    return " ".join([runner, *map(shlex.quote, arguments)])


def reset_tests(test_patch: bytes, base_commit: str) -> list[str]:
    """Commands that undo any change to the paths of `test_patch`, and to no other."""
    parts = diffs.sections(test_patch)
    added = [quote(diffs.printable(part.path)) for part in parts if part.path != part.source]
    changed = [quote(diffs.printable(part.source)) for part in parts if part.source]
    # Some images hold their history squashed into one commit.
    base = f'"$(git rev-parse -q --verify {quote(base_commit + "^{commit}")} || echo HEAD)"'
    commands = [f"rm -rf -- {' '.join(added)}"] if added else []
    return commands + ([f"git --literal-pathspecs checkout -q {base} -- {' '.join(changed)}"] if changed else [])


def put_tests_in_place(test_patch: bytes, base_commit: str) -> list[str]:
    return [*reset_tests(test_patch, base_commit), f"git apply -v {_TEST_PATCH}"] if test_patch else []


def conda_script(test_patch: bytes, base_commit: str, install: Iterable[str], tests: str) -> str:
    """The script of SWE-bench and of the Python sets that copy it."""
    return with_markers([*CONDA, *ENTER, *install, *put_tests_in_place(test_patch, base_commit)], tests)


def row_script(script: str, test_patch: bytes, base_commit: str) -> str:
    """A row's own `eval_script`. Unless it holds `test_patch` and so applies it, we put the tests in place."""
    text = script.encode(errors="replace")
    hunks = re.findall(rb"^@@ [^@\n]* @@", test_patch, re.MULTILINE)
    applies = _APPLIES_A_PATCH.search(script)
    if not test_patch or (applies and all(hunk in text for hunk in hunks)):
        return script
    steps = "; ".join(put_tests_in_place(test_patch, base_commit))
    ensure = f"( cd {WORKDIR}; git apply -R --check {_TEST_PATCH} 2>/dev/null || {{ {steps}; }} )\n"
    # Once at the top, for a script that compiles the tests, and again before they run, for one that resets them.
    lines = script[: script.rindex(START)].split("\n")[:-1]
    while lines and lines[-1].rstrip().endswith(("\\", "&&", "|")):
        lines.pop()
    head = "".join(line + "\n" for line in lines)
    return ("" if applies else ensure) + head + ensure + script[len(head) :]


def instrumented(script: str, nonce: str) -> str:
    """The script to run. It also prints each command that fails, the tests' exit status, and `nonce` after markers."""
    for marker in (START, END):
        script = (marker + nonce).join(script.rsplit(marker, 1))
    lines = script.split("\n")
    last = next(index for index, line in enumerate(lines) if END + nonce in line)
    if START + nonce not in lines[last]:
        lines[last] = f'test_status=$?\n{lines[last]}\necho "{EXIT_CODE}: $test_status"'
    report = f'{{ echo "{COMMAND_FAILED}{nonce}: ${{BASH_COMMAND:0:200}}"; }} 2>/dev/null'
    return "\n".join([f"trap '{report}' ERR", "set -uxo pipefail", *lines])
