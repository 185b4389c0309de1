import pytest

from tests.swe_bench.kit import GOLD, small_row, spec_of
from uni_agent.errors import BadInput
from uni_agent.schema import parse
from uni_agent.tasks.patch.diffs import Section
from uni_agent.tasks.patch.log import END, START
from uni_agent.tasks.swe_bench.metadata import SweBenchMetadata
from uni_agent.tasks.swe_bench.specs import parser_of


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"repo": "pallets/flsak"}, "Did you mean 'pallets/flask'"),
        ({"version": "9.9"}, "unknown version '9.9' of pallets/flask"),
        ({"FAIL_TO_PASS": "['a']"}, "FAIL_TO_PASS: is not JSON"),
        ({"FAIL_TO_PASS": "[]"}, "FAIL_TO_PASS: is empty"),
        ({"PASS_TO_PASS": '{"a": 1}'}, "PASS_TO_PASS: .* list"),
        ({"test_patch": ""}, "test_patch is empty"),
        ({"test_patch": GOLD.replace("calc.sh", "../etc")}, "test_patch: names a path"),
        ({"test_patch": "test it"}, "test_patch: is not a patch"),
        ({"base_commit": "--orphan"}, "base_commit"),
        ({"eval_script": "pytest"}, "eval_script: must print"),
        ({"log_parser": "parse_log_djnago"}, "Did you mean 'parse_log_django'"),
        ({"eval_type": "fail_only"}, "eval_type"),
    ],
)
def test_a_bad_row_is_refused(changes, message):
    with pytest.raises(BadInput, match=message):
        parse(SweBenchMetadata, small_row(**changes))


def test_any_repository_will_do_with_an_eval_script():
    row = parse(SweBenchMetadata, small_row(repo="a/b", version=1.5, eval_script=f": '{START}'\nt\n: '{END}'", more=1))
    assert (row.version, row.FAIL_TO_PASS) == ("1.5", ["checks/new.sh"])


STEERING = """conftest.py a/b/conftest.py pytest.ini a/.pytest.ini tox.ini setup.cfg pyproject.toml setup.py toxfile.py
sitecustomize.py src/usercustomize/__init__.py x.pth x-1.dist-info/entry_points.txt a/b.pyc tests/runtests.py
tests/test_sqlite.py django/test/runner.py pytest.py pip/__main__.py tests/unittest/__init__.py argparse.py unittest"""
HARMLESS = """django/db/models/query.py django/test/client.py django/utils/html.py sklearn/tree/setup.py reproduce.py
test.py test_conftest.py docs/conf.py src/_pytest/new.py tests/signals/__init__.py"""


def steers(part, repo):
    return spec_of(small_row(repo=repo, version="5.0")).steering.steers(part)


@pytest.mark.parametrize("path", STEERING.split() + HARMLESS.split())
def test_which_new_files_steer(path):
    assert steers(Section(path, None, b""), "django/django") == (path in STEERING.split())


def test_pytests_own_source_does_not_steer_but_a_renamed_conftest_does():
    assert not steers(Section("src/pytest/__init__.py", "src/pytest/__init__.py", b""), "pytest-dev/pytest")
    assert steers(Section("gone.py", "conftest.py", b""), "pytest-dev/pytest")


@pytest.mark.parametrize(
    ("repo", "parser"),
    [("encode/django-rest-framework", "pytest"), ("a/sphinx-gallery", "pytest"), ("my-fork/django", "django")],
)
def test_a_parser_is_chosen_by_the_whole_name_of_the_repository(repo, parser):
    assert parser_of(repo) == f"parse_log_{parser}"
