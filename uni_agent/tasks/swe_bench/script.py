"""The evaluation script: ours, or the row's own, with the lines added that let its output be judged."""

from __future__ import annotations

import shlex

from uni_agent.sandbox.quoting import quote
from uni_agent.tasks.swe_bench import diffs
from uni_agent.tasks.swe_bench.git import WORKDIR
from uni_agent.tasks.swe_bench.log import COMMAND_FAILED, END, EXIT_CODE, START
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.specs import ACTIVATE, SPECS

_DATA_FILES = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


def runner_command(row: SweBenchMetadata) -> str:
    """The test runner, on each file of `test_patch` that is not plain data."""
    files = [part.path for part in diffs.sections(diffs.from_row(row.test_patch))]
    targets = [diffs.printable(path) for path in files if not path.endswith(_DATA_FILES)]
    if row.repo == "django/django":
        targets = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in targets]
    return " ".join([SPECS[row.repo][row.version].test, *map(shlex.quote, targets)])


def reset_tests(row: SweBenchMetadata) -> list[str]:
    """Commands that undo any change to the paths of `test_patch`, and to no other."""
    parts = diffs.sections(diffs.from_row(row.test_patch))
    added = [quote(diffs.printable(part.path)) for part in parts if part.path != part.source]
    changed = [quote(diffs.printable(part.source)) for part in parts if part.source]
    # Some images hold their history squashed into one commit.
    base = f'"$(git rev-parse -q --verify {quote(row.base_commit + "^{commit}")} || echo HEAD)"'
    commands = [f"rm -rf -- {' '.join(added)}"] if added else []
    return commands + ([f"git --literal-pathspecs checkout -q {base} -- {' '.join(changed)}"] if changed else [])


def own_script(row: SweBenchMetadata) -> str:
    """The script for a row that has no `eval_script`. It expects `test_patch` in the file `test.patch` beside it."""
    spec = SPECS[row.repo][row.version]
    lines = [
        *ACTIVATE,
        f"cd {WORKDIR}",
        *spec.before,
        f"git config --global --add safe.directory {WORKDIR}",
        spec.install,
        *reset_tests(row),
        'git apply -v "${0%/*}/test.patch"',
        f": '{START}'",
        runner_command(row),
        f": '{END}'",
    ]
    return "\n".join(lines) + "\n"


def eval_script(row: SweBenchMetadata, nonce: str) -> str:
    """The script to run. It also prints each command that fails, the tests' exit status, and `nonce` after markers."""
    script = row.eval_script or own_script(row)
    for marker in (START, END):
        script = (marker + nonce).join(script.rsplit(marker, 1))
    lines = script.split("\n")
    last = next(index for index, line in enumerate(lines) if END + nonce in line)
    if START + nonce not in lines[last]:
        lines[last] = f'test_status=$?\n{lines[last]}\necho "{EXIT_CODE}: $test_status"'
    report = f'{{ echo "{COMMAND_FAILED}{nonce}: ${{BASH_COMMAND:0:200}}"; }} 2>/dev/null'
    return "\n".join([f"trap '{report}' ERR", "set -uxo pipefail", *lines])
