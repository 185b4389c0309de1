"""Write the generated pages of docs/reference/ from the code: `python scripts/write_reference.py`.

Flags come from the argparse parsers, config keys from the pydantic models and the docstring below each field, and
Python names from their definitions. The text is not formatted by argparse or `typing`, whose output varies with the
terminal and the Python version.
"""

import argparse
import ast
import functools
import importlib
import itertools
import json
import pkgutil
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from uni_agent.agents import AgentConfig
from uni_agent.cli.main import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "<!-- Written by scripts/write_reference.py. Change the code, and run that script. -->"
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", Any: "any"}
DATA_SETS = ["swe_bench", "swe_rebench", "swe_bench_multilingual", "swe_smith", "swe_gym", "r2e_gym"]
OTHER_PROGRAMS = ["tasks.harbor.preprocess", "tasks.own_repo.preprocess", "sandbox.conformance.__main__"]

# Each section's heading, its model below `uni_agent`, and a sentence to introduce it.
CONFIG_SECTIONS = [
    ("An entry", "config.models:Entry", "These are the top-level keys of each entry."),
    ("`sandbox`", "config.models:SandboxConfig", "See [sandboxes](../sandboxes.md)."),
    (
        "`sandbox.sandbox_kwargs`",
        "sandbox.provider:ProviderConfig",
        "Every provider takes these. [Their defaults](../sandboxes.md#limits) depend on the machine.",
    ),
    ("`sandbox.sandbox_kwargs` for `docker`", "sandbox.providers.docker.provider:DockerConfig", ""),
    (
        "`sandbox.sandbox_kwargs` for `modal`",
        "sandbox.providers.modal.config:ModalConfig",
        "Other parameters of Modal's `Sandbox.create` are passed on.",
    ),
    ("`sandbox.sandbox_kwargs` for `vefaas`", "sandbox.providers.vefaas.provider:VefaasConfig", ""),
    ("`agent`", "agents.base:AgentConfig", "Every agent takes these."),
    ("`agent.model`", "model.endpoint:ModelConfig", "A sampling value that is not set is not sent."),
    ("`agent` for `react`", "agents.react:ReactConfig", "See [ReAct](../configuration.md#react)."),
    ("`agent.tools`", "tools.base:ToolConfig", "Each item of the list has this key."),
    ("`agent.tools` for `stateful_shell`", "tools.shell:ShellConfig", ""),
    ("`agent` for every CLI", "agents.cli.base:CliConfig", "See [agent CLIs](../agents.md)."),
    ("`agent` for `claude_code`", "agents.cli.claude_code:ClaudeCodeConfig", ""),
    ("`agent` for `mini_swe_agent`", "agents.cli.mini_swe_agent:MiniConfig", ""),
    (
        "Training with verl",
        "framework.settings:FrameworkSettings",
        "These go in verl's config, under `actor_rollout_ref.rollout.custom.agent_framework`. "
        "See [training](../training.md).",
    ),
    ("`agent_runners.<name>`", "framework.settings:RunnerSettings", ""),
    ("`agent_runners.<name>.runner_kwargs`", "framework.settings:RunnerKwargs", ""),
]

# For each module, the page that explains it and its public names. A class is followed by its public methods.
# A name that is listed here must stay compatible in later releases.
PUBLIC = {
    "uni_agent": ("service.md", ["run", "Service rollout rollouts paused stop", "Rollout", "BadInput"]),
    "uni_agent.errors": ("extending.md", ["Fault", "Kind", "Wrecked"]),
    "uni_agent.tasks": ("extending.md", ["Task prepare solve take_patch grade", "TaskMetadata", "Grade"]),
    "uni_agent.tools": ("extending.md", ["Tool call", "ToolConfig", "Arguments", "Observation", "ToolError"]),
    "uni_agent.agents": ("extending.md", ["Agent wire run", "AgentConfig", "Stop"]),
    "uni_agent.agents.cli": (
        "agents.md#adding-a-cli",
        [
            "CliAgent kit launch on_event is_compaction api_failure",
            "CliConfig",
            "Job text",
            "Launch",
            "Transcript say think call count end result note total",
            "Kit",
            "Platform",
            "npm_kit",
        ],
    ),
    "uni_agent.sandbox": (
        "sandboxes.md#your-own-provider",
        [
            "Sandbox exec read_file write_file",
            "ExecResult ok text",
            "FileError",
            "Provider start spawn check stop validate preflight clean clean_owner labels limits_reached "
            "describe_limits share_kit",
            "ProviderConfig",
            "Stream write read close",
            "load_provider",
        ],
    ),
    "uni_agent.gateway": (
        "gateway.md#from-python",
        [
            "Gateway",
            "Settings",
            "validate",
            "Admin create finalize",
            "SessionOptions",
            "Grant",
            "Engine generate",
            "Generation",
            "Output",
            "Overflow",
            "EngineError",
        ],
    ),
    "uni_agent.gateway.parsers": ("model-families.md#a-parser-of-your-own", ["Call"]),
    "uni_agent.scripted": ("tasks.md", ["ScriptedModel", "Request", "Turn"]),
    "uni_agent.results.conversation": ("reference/files.md", ["read_conversation"]),
    "uni_agent.trl": ("training.md", ["Rollouts dataset rollout_func task_reward"]),
    "uni_agent.framework.entry": (
        "training.md",
        ["AgentFrameworkRolloutAdapter create generate_sequences generate_sequences_and_wait close"],
    ),
}


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield "`--help` prints a command's flags. `[env: NAME]` marks a variable that is read if the flag is absent."
    yield table(["Command", "Purpose"], ([f"[`{name}`](#uni-agent-{name})", text] for name, text in COMMANDS.items()))
    of_run = flag_rows(command_parser("run"))
    for name in COMMANDS:
        yield from command_section(command_parser(name), [] if name == "run" else of_run)
    sets = [importlib.import_module(f"uni_agent.tasks.{name}.preprocess").SET for name in DATA_SETS]
    yield from command_section(sets[0].make_parser(), [])
    yield "The other published sets have the same command, with their name in place of `swe_bench` and other defaults:"
    rows = ([f"`{text}`" for text in (each.name, each.dataset, each.split, each.file_name)] for each in sets[1:])
    yield table(["Family", "`--dataset`", "`--split`", "Output"], rows)
    for name in OTHER_PROGRAMS:
        yield from command_section(importlib.import_module(f"uni_agent.{name}").make_parser(), [])


def command_parser(name: str) -> argparse.ArgumentParser:
    command = importlib.import_module(f"uni_agent.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=f"uni-agent {name}", description=command.__doc__)
    command.add_arguments(parser)
    return parser


def command_section(parser: argparse.ArgumentParser, of_run: list[list[str]]) -> Iterator[str]:
    """The flags of one command. If it shares many with `run`, those are only named."""
    yield f"## `{parser.prog}`"
    yield one_line(f"{parser.description} {parser.epilog or ''}")
    rows = flag_rows(parser)
    if len(shared := [row for row in rows if row in of_run]) > 4:
        names = ", ".join(f"`{flag.strip('`').split()[0]}`" for flag, _ in shared)
        yield f"It takes these flags of [`run`](#uni-agent-run): {names}."
        rows = [row for row in rows if row not in shared]
    if rows:
        yield table(["Argument", "Meaning"], rows)


def flag_rows(parser: argparse.ArgumentParser) -> list[list[str]]:
    rows = []
    for action in parser._actions[1:]:  # the first is --help
        if not action.help:
            raise SystemExit(f"{parser.prog}: '{action.dest}' has no help text. Add one.")
        value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
        words = [", ".join(action.option_strings), value * (action.nargs != 0), "..." * (action.nargs in ("+", "*"))]
        required = " (required)" if action.option_strings and action.required else ""
        rows.append([f"`{one_line(' '.join(words))}`{required}", one_line(action.help % vars(action))])
    return rows


def config_page() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "These are the keys of the task config. [Configuration](../configuration.md) explains how they are merged with "
        "each row and with `--set`. An unknown key is refused. A key with no default here may be left out, unless it "
        "is marked as required."
    )
    for heading, path, introduction in CONFIG_SECTIONS:
        yield from (f"## {heading}", introduction)
        yield table(["Key", "Type", "Default", "Meaning"], key_rows(pkgutil.resolve_name(f"uni_agent.{path}")))


def key_rows(model: type[BaseModel]) -> Iterator[list[str]]:
    """A row for each field that the model declares itself."""
    body = definition(model.__module__, model.__name__).body
    for statement, following in itertools.pairwise([*body, None]):
        if isinstance(statement, ast.AnnAssign):
            name = ast.unparse(statement.target)
            if not isinstance(following, ast.Expr):
                raise SystemExit(f"{model.__name__}.{name} has no description. Add a docstring below the field.")
            field, meaning = model.model_fields[name], one_line(ast.literal_eval(following.value))
            default = "`react`" if (model, name) == (AgentConfig, "name") else default_text(field)
            yield [f"`{name}`", type_name(field.annotation), default, meaning]


def default_text(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    is_shown = isinstance(field.default, int | float | str | list)
    return "`" + json.dumps(field.default).replace('"', "") + "`" if is_shown else ""


def type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return type_name(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (Union, UnionType):
        return " or ".join(type_name(each) for each in arguments if each is not NoneType)
    return TYPE_NAMES.get(origin) or ("mapping" if issubclass(origin, dict | BaseModel) else "list")


@functools.cache
def definition(module: str, name: str) -> Any:
    """The syntax tree of a class or function, found through re-exports. Nothing is imported, so no extra is needed."""
    path = ROOT / module.replace(".", "/")
    tree = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes())
    for node in itertools.chain(tree.body, ast.walk(tree)):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return definition(node.module, name)
    raise SystemExit(f"{module} has no '{name}', which is a public name.")


def python_page() -> Iterator[str]:
    yield "# Python names"
    yield "These names stay compatible from release to release. Names that the manual does not show may change."
    for module, (page, entries) in PUBLIC.items():
        yield from (f"## `{module}`", f"See [{page.partition('#')[0]}](../{page}).")
        rows = []
        for name, *methods in map(str.split, entries):
            node = definition(module, name)
            members = {getattr(each, "name", ""): each for each in node.body}
            rows += [name_row(node, ""), *(name_row(members[method], f"{name}.") for method in methods)]
        yield table(["Name", "Description"], rows)


def name_row(node: Any, prefix: str) -> list[str]:
    text = one_line(ast.get_docstring(node))
    if not text:
        raise SystemExit(f"{prefix}{node.name} is public, and has no docstring. Add one.")
    decorators = [ast.unparse(each) for each in node.decorator_list]
    if not isinstance(node, ast.ClassDef):
        keyword = "async " * isinstance(node, ast.AsyncFunctionDef)
        return [f"`{keyword}{prefix}{node.name}{'' if 'property' in decorators else parameters(node)}`", text]
    if "StrEnum" in map(ast.unparse, node.bases):
        values = [ast.unparse(each.targets[0]) for each in node.body if isinstance(each, ast.Assign)]
        text += f" Members: {', '.join(f'`{value}`' for value in values)}."
    elif any("dataclass" in each for each in decorators):
        fields = [ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
        text += f" Fields: {', '.join(f'`{field}`' for field in fields)}."
    constructor = [parameters(each) for each in node.body if getattr(each, "name", "") == "__init__"]
    return [f"class `{node.name}{''.join(constructor)}`", text]


def parameters(function: Any) -> str:
    """The parameters and their defaults, without `self` or type annotations."""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return "(" + re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args)) + ")"


def pages() -> dict[Path, str]:
    parts = {"commands": commands_page(), "config": config_page(), "python": python_page()}
    return {
        ROOT / f"docs/reference/{name}.md": "\n\n".join(filter(None, [*page, NOTICE])) + "\n"
        for name, page in parts.items()
    }


if __name__ == "__main__":
    for target, content in pages().items():
        target.write_text(content, encoding="utf-8")
