"""The task family `swe_bench`."""

from __future__ import annotations

import dataclasses

from uni_agent.tasks.patch import diffs, script
from uni_agent.tasks.patch.metadata import swebench_image
from uni_agent.tasks.patch.parsers import PARSERS
from uni_agent.tasks.patch.spec import EvalSpec
from uni_agent.tasks.patch.steering import LANGUAGES, Steering, names
from uni_agent.tasks.patch.task import PatchTask
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.specs import RUNNERS, SPECS, parser_of

_TEST_FOLDERS = names("tests /testing")  # not `test`, which is source code in Django


class SweBenchTask(PatchTask[SweBenchMetadata]):
    Config = SweBenchMetadata
    answer_fields = frozenset({"eval_script"})  # it holds test_patch

    def default_image(self) -> str:
        return swebench_image(self.metadata.instance_id)

    def eval_spec(self) -> EvalSpec:
        row = self.metadata
        log_format = PARSERS[row.log_parser or parser_of(row.repo)]
        test_patch = diffs.from_row(row.test_patch)
        return EvalSpec(
            script=self._script(test_patch),
            log_format=log_format,
            fail_to_pass=row.FAIL_TO_PASS,
            pass_to_pass=row.PASS_TO_PASS,
            steering=self._steering(log_format.language),
            gold=diffs.from_row(row.patch),
            test_patch=test_patch,
            base_commit=row.base_commit,
            activate=script.CONDA_FOR_AGENT,
        )

    def _script(self, test_patch: bytes) -> str:
        row = self.metadata
        if row.eval_script:
            return script.row_script(row.eval_script, test_patch, row.base_commit)
        spec, targets = SPECS[row.repo][row.version], script.files_to_run(test_patch)
        if row.repo == "django/django":
            targets = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in targets]
        tests = script.command(spec.test, targets)
        return script.conda_script(test_patch, row.base_commit, [*spec.before, spec.install], tests)

    def _steering(self, language: str) -> Steering:
        if language != "python":
            return LANGUAGES[language]
        runners = RUNNERS.get(self.metadata.repo, ())
        return dataclasses.replace(LANGUAGES[language], tests=_TEST_FOLDERS, runners=runners)
