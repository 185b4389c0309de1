"""How each repository is installed and tested. The commands are those of the official harness, version 4.1.0."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Spec:
    install: str = "python -m pip install -e ."
    test: str = "pytest -rA"
    before: tuple[str, ...] = ()


def _for(versions: str, spec: Spec) -> dict[str, Spec]:
    return dict.fromkeys(versions.split(), spec)


_ASTROPY = "python -m pip install -e .[test] --verbose"
_DJANGO = "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1"
_SEABORN = "pytest --no-header -rA"
_SETUP_PY = "python setup.py install"
_LANG, _LC_ALL, _LANGUAGE = "export LANG=en_US.UTF-8", "export LC_ALL=en_US.UTF-8", "export LANGUAGE=en_US:en"
_UTF8 = (_LANG, _LC_ALL, "export PYTHONIOENCODING=utf8", _LANGUAGE)
_LOCALE = ("sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen", _LANG, _LANGUAGE, _LC_ALL)

SPECS: dict[str, dict[str, Spec]] = {
    "astropy/astropy": {
        **_for("0.1 0.2 0.3 0.4 1.1 1.2 1.3", Spec(_ASTROPY, "pytest -rA -vv -o console_output_style=classic --tb=no")),
        **_for("3.0 3.1 3.2 4.1 4.2 4.3 5.0 5.1 5.2 v5.3", Spec(_ASTROPY)),
    },
    "django/django": {
        **_for("1.4 1.5 1.6", Spec(_SETUP_PY, _DJANGO)),
        **_for("1.7 1.8 1.10 1.11 2.0 2.1 2.2", Spec(_SETUP_PY, _DJANGO, _UTF8)),
        **_for("1.9", Spec(_SETUP_PY, "./tests/runtests.py --verbosity 2", _UTF8)),
        **_for("3.0 3.1 3.2", Spec(test=_DJANGO, before=_LOCALE)),
        **_for("4.0 4.1 4.2 5.0 5.1 5.2", Spec(test=_DJANGO)),
    },
    "matplotlib/matplotlib": {
        **_for("1.0 1.1 1.2 1.3 1.4 1.5 2.0 2.1 2.2", Spec(f"python setup.py build; {_SETUP_PY}")),
        **_for("3.0 3.1 3.2 3.3 3.4 3.5 3.6 3.7", Spec()),
        **_for("3.8 3.9", Spec('python -m pip install --no-build-isolation -e ".[dev]"')),
    },
    "mwaskom/seaborn": {
        **_for("0.11", Spec(test=_SEABORN)),
        **_for("0.12 0.13 0.14", Spec("python -m pip install -e .[dev]", _SEABORN)),
    },
    "pallets/flask": _for("2.0 2.1 2.2 2.3 3.0 3.1", Spec()),
    "psf/requests": _for(
        "0.7 0.8 0.9 0.11 0.13 0.14 1.1 1.2 2.0 2.2 2.3 2.4 2.5 2.7 2.8 2.9 2.10 2.11 2.12 2.17 2.18 2.19 2.22 "
        "2.25 2.26 2.27 2.31 3.0",
        Spec("python -m pip install ."),
    ),
    "pydata/xarray": _for("0.12 0.18 0.19 0.20 2022.03 2022.06 2022.09 2023.07 2024.05", Spec()),
    "pylint-dev/pylint": _for("2.8 2.9 2.10 2.11 2.13 2.14 2.15 2.16 2.17 3.0 3.1 3.2 3.3 4.0", Spec()),
    "pytest-dev/pytest": _for(
        "4.4 4.5 4.6 5.0 5.1 5.2 5.3 5.4 6.0 6.2 6.3 7.0 7.1 7.2 7.4 8.0 8.1 8.2 8.3 8.4", Spec()
    ),
    "scikit-learn/scikit-learn": _for(
        "0.20 0.21 0.22 1.3 1.4 1.5 1.6", Spec("python -m pip install -v --no-use-pep517 --no-build-isolation -e .")
    ),
    "sphinx-doc/sphinx": _for(
        "1.5 1.6 1.7 1.8 2.0 2.1 2.2 2.3 2.4 3.0 3.1 3.2 3.3 3.4 3.5 4.0 4.1 4.2 4.3 4.4 4.5 5.0 5.1 5.2 5.3 "
        "6.0 6.2 7.0 7.1 7.2 7.3 7.4 8.0 8.1",
        Spec("python -m pip install -e .[test]", "tox --current-env -epy39 -v --"),
    ),
    "sympy/sympy": _for(
        "0.7 1.0 1.1 1.2 1.4 1.5 1.6 1.7 1.8 1.9 1.10 1.11 1.12 1.13 1.14",
        Spec(test="PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose"),
    ),
}


# The log parser of each repository that does not use `parse_log_pytest`, or has another name for it.
PARSER_NAMES = {
    "astropy/astropy": "astropy",
    "django/django": "django",
    "marshmallow-code/marshmallow": "marshmallow",
    "matplotlib/matplotlib": "matplotlib",
    "mwaskom/seaborn": "seaborn",
    "pallets/flask": "flask",
    "psf/requests": "requests",
    "pvlib/pvlib-python": "pvlib",
    "pydata/xarray": "xarray",
    "pydicom/pydicom": "pydicom",
    "pylint-dev/astroid": "astroid",
    "pylint-dev/pylint": "pylint",
    "pyvista/pyvista": "pyvista",
    "scikit-learn/scikit-learn": "scikit",
    "sphinx-doc/sphinx": "sphinx",
    "sqlfluff/sqlfluff": "sqlfluff",
    "sympy/sympy": "sympy",
}
# The paths of a repository's own test runner start with one of these.
RUNNERS = {
    "astropy/astropy": ("astropy/tests/plugins/", "astropy/tests/pytest_plugins.py"),
    "django/django": ("tests/runtests.py", "tests/test_sqlite", "django/test/runner.py"),
    "sphinx-doc/sphinx": ("sphinx/testing/fixtures.py",),
    "sympy/sympy": ("bin/test", "bin/get_sympy", "sympy/testing/runtests", "sympy/utilities/runtests"),
}


def parser_of(repo: str) -> str:
    """The name of a repository's parser. A fork, which has the same name under another owner, gets the same."""
    by_name = {known.partition("/")[2]: parser for known, parser in PARSER_NAMES.items()}
    return "parse_log_" + by_name.get(repo.rpartition("/")[2], "pytest")
