"""R2E-Gym: the image holds the hidden tests and their command, and every test must end as it does with the fix."""

from __future__ import annotations

import shlex
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from uni_agent import jsontext
from uni_agent.tasks.base import TaskMetadata
from uni_agent.tasks.patch import diffs, history, script
from uni_agent.tasks.patch.git import WORKDIR
from uni_agent.tasks.patch.log import Rules
from uni_agent.tasks.patch.metadata import TestNames
from uni_agent.tasks.patch.parsers import LogFormat, python
from uni_agent.tasks.patch.spec import EvalSpec, Setup
from uni_agent.tasks.patch.steering import LANGUAGES
from uni_agent.tasks.patch.task import PatchTask
from uni_agent.tasks.r2e_gym.parser import Summary, plain

# Notes that the makers' tools leave in some images. They hold the fix or the expected results.
_NOTES = "expected_test_output.json parsed_commit.json execution_result.json syn_issue.json modified_*.json"
_TESTS = "r2e_tests run_tests.sh"
_ACTIVATE = f"export VIRTUAL_ENV={WORKDIR}/.venv PATH={WORKDIR}/.venv/bin:$PATH"
_TESTS_IN_PLACE = "if [ -d /r2e_tests ]; then rm -rf r2e_tests; cp -r /r2e_tests r2e_tests; fi"


def _remove(names: str) -> str:
    """A script that removes these from the repository, root's home and `/`, and from the history if git has them."""
    patterns = shlex.join(f":(glob){name}" for name in names.split())
    return f"""
for path in {{.,/root,}}/{{{",".join(names.split())}}}; do
  rm -rf "$path" 2>/dev/null || [ -z "$(find "$path" -type f)" ] || fail "cannot remove $path, which gives the fix away"
done
if [ -n "$(git ls-files -- {patterns})" ]; then {history.NEW_ROOT} fi
"""


def _from_json(value: Any) -> Any:
    return jsontext.loads(value) if isinstance(value, str) else value


class R2eMetadata(TaskMetadata):
    repo: str = ""
    patch: str = ""
    expected_output_json: Annotated[dict[str, str], BeforeValidator(_from_json), Field(min_length=1)]
    FAIL_TO_PASS: TestNames = []  # the tests whose status the fix changes


class R2eTask(PatchTask[R2eMetadata]):
    Config = R2eMetadata
    answer_fields = PatchTask.answer_fields | {"expected_output_json", "commit_hash", "parsed_commit_content"}

    def eval_spec(self) -> EvalSpec:
        row = self.metadata
        expected = {plain(name): status for name, status in row.expected_output_json.items()}
        targets = expected.keys() & row.FAIL_TO_PASS
        return EvalSpec(
            script=script.with_markers([*script.ENTER, _ACTIVATE, _TESTS_IN_PLACE], "bash run_tests.sh"),
            log_format=LogFormat("python", lambda: Summary(expected), python.HINT),
            fail_to_pass=[name for name in expected if name in targets],
            pass_to_pass=[name for name in expected if name not in targets],
            steering=LANGUAGES["python"],
            rules=Rules(),
            expected=expected,
            gold=diffs.from_row(row.patch),
            protected=frozenset(_TESTS.split()),
            setup=Setup(_remove(_NOTES), hide=_remove(f"{_TESTS} .pytest_cache")),
            activate=_ACTIVATE,
        )
