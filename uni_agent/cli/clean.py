"""Remove the sandboxes that killed runs left behind. Those of a live run, and of other users, are kept."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from uni_agent.cli import text
from uni_agent.errors import BadInput, Fault

if TYPE_CHECKING:
    from uni_agent.sandbox import ProviderConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--run-id", metavar="ID", help="remove only this run's sandboxes, including those of its remote workers")
    text.add_log_dir(parser)
    add("--provider", action="append", metavar="NAME", help="a provider to clean; may be repeated (default: all)")
    add("--task-config", metavar="FILE", help="clean this config's provider, with its docker_binary or app_name")
    add("--set", action="append", metavar="KEY=VALUE", help="override a value of the task config")


def main(args: argparse.Namespace) -> int:
    import asyncio

    providers = _providers(args)
    named = bool(args.provider or args.task_config)
    with _labels(args) as labels:
        return asyncio.run(_clean(providers, labels, named))


def _providers(args: argparse.Namespace) -> list[tuple[str, ProviderConfig]]:
    from uni_agent.sandbox import load_provider
    from uni_agent.schema import parse

    wanted: list[tuple[str, object]] = [(name, {}) for name in args.provider or ()]
    if args.task_config:
        from uni_agent.config import TaskConfigFile
        from uni_agent.config.rows import dig

        for entry in TaskConfigFile.load(args.task_config, args.set or ()).entries.values():
            wanted.append((str(dig(entry, "sandbox", "provider") or "local"), dig(entry, "sandbox", "sandbox_kwargs")))
    elif args.set:
        raise BadInput("--set changes a task config. Give --task-config too.")
    providers = []
    for name, kwargs in wanted or _configured_providers():
        provider = name, parse(load_provider(name).Config, kwargs or {}, "sandbox.sandbox_kwargs")
        if provider not in providers:
            providers.append(provider)
    return providers


def _configured_providers() -> Iterator[tuple[str, object]]:
    yield "local", {}
    if program := next(filter(shutil.which, ("docker", "podman")), None):
        yield "docker", {"docker_binary": program}
    modal_file = os.path.expanduser(os.environ.get("MODAL_CONFIG_PATH") or "~/.modal.toml")
    if os.environ.get("MODAL_TOKEN_ID") or os.path.exists(modal_file):
        yield "modal", {}
    if os.environ.get("VEFAAS_FUNCTION_ID"):
        yield "vefaas", {}


@contextlib.contextmanager
def _labels(args: argparse.Namespace) -> Iterator[list[str | None]]:
    """The labels of the runs to clean up, which are locked against resuming meanwhile. None means any dead run."""
    from uni_agent.results import layout
    from uni_agent.results.claim import Claim, is_live
    from uni_agent.results.journal import read_run

    if args.run_id is None and args.log_dir is None:
        yield [None]
        return
    folder: Path = text.log_dir(args.log_dir, args.run_id)
    if args.run_id is None:
        runs = [run for run in layout.run_ids(folder) if not is_live(folder, run)]
    elif layout.journal_path(folder, args.run_id).exists():
        runs = [args.run_id]
    else:
        raise BadInput(f"{folder} has no run '{args.run_id}'. Check --log-dir; `uni-agent report` lists its runs.")
    with contextlib.ExitStack() as claims:
        try:
            for run in runs:
                claims.enter_context(Claim(folder, run))
        except OSError as error:
            raise BadInput(f"cannot lock the runs in {folder}: {error}. Clean as the user who ran them.") from None
        yield [layout.run_label(folder, run, read_run(folder, run).salt) for run in runs]


async def _clean(providers: list[tuple[str, ProviderConfig]], labels: list[str | None], named: bool) -> int:
    """A provider that cannot be reached is an error if the user named it. The others are cleaned all the same."""
    from uni_agent.sandbox import load_provider

    status = 0
    for name, options in providers:
        try:
            removed = sum([await load_provider(name).clean(label, options) for label in labels])
            text.show([f"{name}: removed {removed} sandbox{'' if removed == 1 else 'es'}"])
        except BadInput as problem:
            text.show([f"error: {name}: {problem}" if named else f"{name}: not looked at: {problem}"], sys.stderr)
            status = 2 if named else status
        except Fault as fault:
            text.show([f"error: {name}: {fault}"], sys.stderr)
            status = max(status, 1)
    return status
