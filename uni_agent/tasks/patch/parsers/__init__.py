"""Turn the output of test runners, line by line, into test names and statuses.

A data set's lists of tests were made by its makers' parsers, so their quirks are part of each test's name and are kept
here on purpose. The tests compare these parsers with those of swebench 5.0.2.
"""

from __future__ import annotations

from uni_agent.tasks.patch.parsers import java, javascript, native, python, ruby_php
from uni_agent.tasks.patch.parsers.base import LogFormat, Parser, stateless

__all__ = ["PARSERS", "LogFormat"]


def _python(names: str, parser: Parser) -> dict[str, LogFormat]:
    return dict.fromkeys(names.split(), stateless("python", parser, python.HINT))


_FORMATS = {
    **_python("pytest astroid flask marshmallow pvlib pyvista sqlfluff xarray", python.pytest_first_word),
    **_python("pytest_options pydicom pylint requests", python.pytest_short_paths),
    **_python("pytest_v2 astropy scikit sphinx", python.pytest_whole_name),
    **_python("matplotlib", python.matplotlib),
    **_python("seaborn", python.seaborn),
    **_python("sympy", python.sympy),
    "django": LogFormat("python", python.Django, python.HINT),
    "doctest": LogFormat("c", native.Doctest),
    "googletest": stateless("c", native.googletest),
    "jq": stateless("c", native.automake),
    "micropython_test": stateless("c", native.micropython),
    "redis": stateless("c", native.redis),
    "gotest": stateless("go", native.go_test),
    "cargo": stateless("rust", native.cargo),
    "ant": stateless("java", java.ant),
    "gradle_custom": LogFormat("java", java.Gradle),
    "maven": LogFormat("java", java.Maven),
    "jest": stateless("javascript", javascript.jest),
    "jest_json": stateless("javascript", javascript.jest_json),
    "karma": LogFormat("javascript", javascript.Karma),
    "tap": stateless("javascript", javascript.tap),
    "vitest": stateless("javascript", javascript.vitest),
    "phpunit": LogFormat("php", ruby_php.PhpUnit),
    "cucumber": stateless("ruby", ruby_php.cucumber),
    "minitest": stateless("ruby", ruby_php.minitest),
    "rspec_transformed_json": stateless("ruby", ruby_php.rspec),
    "ruby_unit": stateless("ruby", ruby_php.test_unit),
}
# By the names in the column `log_parser`.
PARSERS = {f"parse_log_{name}": log_format for name, log_format in _FORMATS.items()}
