"""SWE-Gym: eleven Python repositories, tested as SWE-bench tests its own."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pydantic import field_validator

from uni_agent.errors import choices
from uni_agent.schema import Text
from uni_agent.tasks.patch import diffs, script
from uni_agent.tasks.patch.log import SWEBENCH_4
from uni_agent.tasks.patch.metadata import PullRequest, swebench_image
from uni_agent.tasks.patch.parsers import PARSERS, LogFormat, python
from uni_agent.tasks.patch.parsers.base import Results, stateless
from uni_agent.tasks.patch.spec import EvalSpec
from uni_agent.tasks.patch.steering import LANGUAGES
from uni_agent.tasks.patch.task import PatchTask


def _pydantic(line: str) -> Results:
    """Its pytest plugin prints the share of finished tests after FAILED."""
    return python.pytest_coloured(re.sub(r"FAILED(?:\x1b\[\d+m|\s)*(?<!\x1b)\[[^\]\x1b]{0,200}\]", "FAILED", line))


@dataclass(frozen=True)
class Repository:
    test: str
    before: str = ""  # the images hold an editable install, so most repositories need no step before the tests
    log_format: LogFormat = PARSERS["parse_log_pytest"]


_MYPY = "python/mypy"
REPOSITORIES = {
    "bokeh/bokeh": Repository("pytest -rA -n0"),
    "conan-io/conan": Repository("pytest -n0 -rA", "export PYTHONPATH=${PYTHONPATH:-}:/testbed"),
    "dask/dask": Repository("pytest -n0 -rA --color=no", "python -m pip install --no-deps -e ."),
    "facebookresearch/hydra": Repository("pytest -rA --tb=long"),
    "getmoto/moto": Repository("pytest -n0 -rA", "make init"),
    "iterative/dvc": Repository("pytest -rA"),
    "modin-project/modin": Repository("pytest -n0 -rA"),
    "pandas-dev/pandas": Repository("pytest -rA --tb=long", "python -m pip install -ve . --no-build-isolation"),
    "project-monai/monai": Repository("pytest -rA"),
    "pydantic/pydantic": Repository(
        "pytest -rA --tb=short -vv -o console_output_style=classic --no-header",
        log_format=stateless("python", _pydantic, python.HINT),
    ),
    _MYPY: Repository("pytest -n0 -rA -k"),  # every version of mypy depends on xdist, which knows -n0
}


class GymMetadata(PullRequest):
    version: Text = ""

    @field_validator("repo")
    @classmethod
    def _known(cls, repo: str) -> str:
        if repo.lower() not in REPOSITORIES:
            raise ValueError(f"'{repo}' is not a repository of SWE-Gym. {choices(repo.lower(), REPOSITORIES)}")
        return repo


class GymTask(PatchTask[GymMetadata]):
    Config = GymMetadata

    def default_image(self) -> str:
        return swebench_image(self.metadata.instance_id, "xingyaoww", "_s_")

    def eval_spec(self) -> EvalSpec:
        row = self.metadata
        repository, test_patch = REPOSITORIES[row.repo.lower()], diffs.from_row(row.test_patch)
        arguments = script.files_to_run(test_patch)
        if row.repo.lower() == _MYPY:  # its tests are cases in data files, which pytest selects by name
            arguments = [" or ".join(re.findall(r"\[case ([^\]\n]+)\]", row.test_patch))]
        tests = script.command(repository.test, arguments)
        return EvalSpec(
            script=script.conda_script(test_patch, row.base_commit, [repository.before], tests),
            log_format=repository.log_format,
            fail_to_pass=row.FAIL_TO_PASS,
            pass_to_pass=row.PASS_TO_PASS,
            steering=LANGUAGES["python"],
            rules=SWEBENCH_4,
            gold=diffs.from_row(row.patch),
            test_patch=test_patch,
            base_commit=row.base_commit,
            activate=script.CONDA_FOR_AGENT,
        )
