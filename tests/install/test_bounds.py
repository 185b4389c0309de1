"""The ranges of the dependencies in pyproject.toml."""

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.parts import ROOT
from tests.support.wheel import PROJECT

DECLARED = [*PROJECT["dependencies"], *(each for extra in PROJECT["optional-dependencies"].values() for each in extra)]


@pytest.mark.parametrize("declared", DECLARED)
def test_a_dependency_has_both_bounds_and_a_locked_version_between_them(declared):
    requirement = Requirement(declared)
    operators = {bound.operator for bound in requirement.specifier}
    assert "==" in operators or (">=" in operators and operators & {"<", "<="})
    lock = map(Requirement, (ROOT / "requirements.lock").read_text().splitlines())
    pins = [pin for line in lock if line.name == canonicalize_name(requirement.name) for pin in line.specifier]
    assert pins and all(pin.version in requirement.specifier for pin in pins)
