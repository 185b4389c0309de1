"""The recipes, as docs/verl.md gives their commands."""

import argparse
import re
import shlex
from dataclasses import dataclass

from tests.support.parts import ROOT
from tests.swe_bench.kit import small_row
from uni_agent.agents import AgentConfig
from uni_agent.cli import flags, run_verl
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile
from uni_agent.framework.options import VerlOptions
from uni_agent.service.options import parse_options
from uni_agent.tasks.swe_bench.preprocess import convert


@dataclass
class Recipe:
    options: VerlOptions
    agent: AgentConfig

    @property
    def model(self):
        return self.agent.model


def options_of(*words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    run_verl.add_arguments(parser)
    return parse_options(VerlOptions, flags.given(parser.parse_args(words)))


def recipes():
    page = (ROOT / "docs/verl.md").read_text().partition("## Recipes")[2].replace("\\\n", " ")
    found = []
    for command in re.findall(r"parallel_infer_verl\.py (.*)", page):
        options = options_of(*shlex.split(command))
        resolver = Resolver(TaskConfigFile.load(ROOT / options.task_config), RunEndpoint(by_session=True))
        found.append(Recipe(options, resolver.resolve(convert(small_row(), "small"), "a row").agent))
    return found
