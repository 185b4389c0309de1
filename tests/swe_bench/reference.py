"""Ask the official `swebench` and `swesmith` packages. Run as a script, by the Python of an environment of its own."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import runpy
import sys
import types
from unittest.mock import MagicMock

# These serve downloads and containers, which nothing here calls. Without them the package is 2 MB and loads at once.
UNUSED = ("datasets", "docker", "dotenv", "requests", "tqdm", "huggingface_hub", "yaml", "rich", "modal", "ghapi")


class Unused(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in UNUSED else None

    def exec_module(self, module):
        module.__getattr__ = lambda name: MagicMock()


def commands(rows):
    from swebench.harness.constants import MAP_REPO_VERSION_TO_SPECS
    from swebench.harness.test_spec.python import make_eval_script_list_py

    for row in rows:
        specs = MAP_REPO_VERSION_TO_SPECS[row["repo"]][row["version"]]
        yield make_eval_script_list_py(row, specs, "testbed", "/testbed", row["base_commit"], row["test_patch"])


def reports(cases):
    from swebench.harness.grading import get_eval_report, get_logs_eval
    from swebench.harness.utils import make_test_spec

    for row, path in cases:
        spec = make_test_spec(row)
        (report,) = get_eval_report(spec, {"instance_id": "", "model_patch": ""}, path, True).values()
        yield {**report, "statuses": get_logs_eval(spec, path)[0]}


def parses(cases):
    from swebench.harness.log_parsers import PARSER_REGISTRY

    for parser, text in cases:
        try:
            yield PARSER_REGISTRY[parser](text, None)
        except IndexError:  # Karma's parser fails on a log that steps out of more suites than it has entered
            yield None


def smith_parses(cases):
    from swesmith.profiles import registry

    for repo, text in cases:
        try:
            yield registry.get(repo).log_parser(text)
        except IndexError:  # the parser for .NET fails on a status with no name after it
            yield None


def smith_commands(rows):
    from swesmith.profiles import registry

    for row in rows:
        yield registry.get_from_inst(row).get_test_cmd(row)[0]


def old_parses(cases):
    from swebench.harness.log_parsers import python

    for parser, text in cases:
        yield getattr(python, parser)(text, None)


def derived_tables(script_and_folder):
    script, folder = script_and_folder
    yield runpy.run_path(script)["write"](folder)


if __name__ == "__main__":
    sys.meta_path.append(Unused())
    root = importlib.util.find_spec("swebench").submodule_search_locations[0]
    for name, folder in (("swebench", root), ("swebench.harness", f"{root}/harness")):  # these import everything
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [folder]
    with contextlib.redirect_stdout(sys.stderr):  # some parsers print warnings
        answers = list(globals()[sys.argv[1]](json.load(sys.stdin)))
    json.dump(answers, sys.stdout)
