"""Make rows from the commits or patches of your own repository. It runs the tests to find those that each fixes."""

from __future__ import annotations

import argparse
import asyncio
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.progress import Progress

from uni_agent.errors import BadInput, Fault, Wrecked, choices
from uni_agent.files import user_path
from uni_agent.sandbox import SandboxSpec, load_provider
from uni_agent.schema import parse
from uni_agent.tasks import preprocessing, sources
from uni_agent.tasks.base import TaskOptions
from uni_agent.tasks.own_repo.changes import Change, Repository, read_patch
from uni_agent.tasks.own_repo.discovery import Discovery
from uni_agent.tasks.own_repo.task import DEFAULT_PARSER, OwnRepoMetadata, OwnRepoTask
from uni_agent.tasks.patch import diffs, rows, steering
from uni_agent.tasks.patch.parsers import PARSERS
from uni_agent.tasks.patch.preprocess import LeftOut, Record, report

FILE_NAME = "own_repo.parquet"
OVERHEAD = 1800  # seconds of a sandbox's lifetime beside the tests


class RowMaker:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.repository = Repository(args.repo)
        self.changes = _changes(self.repository, args)
        self.statements = _statements(args.statements, self.changes) if args.statements else {}
        provider = load_provider(args.provider)
        spec = SandboxSpec(args.provider, args.image, args.network, args.timeout + OVERHEAD, options=provider.Config())
        provider.validate(spec)
        self.discovery = Discovery(spec, TaskOptions(args.timeout), args.repeats)
        usual = steering.LANGUAGES[PARSERS[args.log_parser].language].tests
        self.is_test = (steering.names(" ".join(args.test_files)) if args.test_files else usual).search

    async def make_rows(self, left_out: Counter[str]) -> list[Record]:
        """The rows, in the order of the changes."""
        made: dict[int, Record] = {}
        waiting = iter(enumerate(self.changes))

        async def work(progress: Progress) -> None:
            for index, change in waiting:
                try:
                    made[index] = await self._row(change)
                except LeftOut as reason:
                    left_out[reason.args[0]] += 1
                    progress.console.out(f"Left out {change.name}: {'. '.join(reason.args)}", highlight=False)
                progress.advance(progress.task_ids[0])
                if self.args.max_instances and len(made) >= self.args.max_instances:
                    return

        with Progress(console=Console(stderr=True)) as progress:
            progress.add_task("Running the tests", total=len(self.changes))
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(min(self.args.concurrency, len(self.changes))):
                        group.create_task(work(progress))
            except* (Fault, Wrecked, BadInput) as faults:
                raise BadInput(f"cannot run the tests in {self.args.image}: {faults.exceptions[0]}") from None
        return [made[index] for index in sorted(made)][: self.args.max_instances]

    async def _row(self, change: Change) -> Record:
        statement = self.statements.get(change.name, change.message).strip()
        if change.base is None:
            raise LeftOut("it is the repository's first commit")
        if not statement:
            raise LeftOut("an empty problem statement", "Give one with --statements")
        parts = diffs.sections(change.patch)
        fix = b"".join(part.text for part in parts if not self.is_test(part.path))
        if not fix:
            raise LeftOut("it changes nothing but tests")
        setup_patch = await self.discovery.setup_patch(self.repository, change.base)
        metadata: dict[str, Any] = {
            "instance_id": f"{self.repository.name}__{change.name}",
            "repo": self.repository.name,
            "base_commit": "HEAD" if setup_patch == b"" else change.base,
            "patch": _text(fix),
            "test_patch": _text(b"".join(part.text for part in parts if self.is_test(part.path))),
            "setup_patch": _text(setup_patch or b""),
            "test_cmd": self.args.test_cmd,
            "log_parser": self.args.log_parser,
            "problem_statement": statement,
            "FAIL_TO_PASS": [],
            "PASS_TO_PASS": [],
        }
        tests = OwnRepoTask(parse(OwnRepoMetadata, metadata), self.discovery.options).tests
        metadata["FAIL_TO_PASS"], metadata["PASS_TO_PASS"] = await self.discovery.test_lists(tests)
        return rows.make_row("own_repo", self.repository.name, self.args.image, metadata)


def _text(patch: bytes) -> str:
    try:
        return patch.decode()
    except UnicodeError:
        raise LeftOut("it changes text that is not UTF-8") from None


def _changes(repository: Repository, args: argparse.Namespace) -> list[Change]:
    changes = [repository.change(commit) for commit in repository.commits(args.commits)]
    changes += [read_patch(path, repository.commit(args.base)) for path in args.patches]
    if not changes:
        raise BadInput("there are no changes to turn into rows. Give --commits or --patches, or another range.")
    if twice := [name for name, count in Counter(change.name for change in changes).items() if count > 1]:
        raise BadInput(f"two patch files have the name '{twice[0]}', which would be the id of both. Rename one.")
    return changes


def _statements(path: str, changes: list[Change]) -> dict[str, str]:
    """Problem statements by the name of their change. A commit's hash may be abbreviated."""
    statements = {}
    for place, record, _ in sources.read(user_path(path)):
        name, text = record.get("change"), record.get("problem_statement")
        if not isinstance(name, str) or not isinstance(text, str):
            raise BadInput(f"{place}: needs the keys `change` and `problem_statement`, each with text.")
        named = [each.name for each in changes if each.name == name or (len(name) >= 7 and each.name.startswith(name))]
        if name not in named and len(named) != 1:
            raise BadInput(f"{place}: '{name}' names none of the changes, or several. Correct it, or remove the row.")
        statements[name if name in named else named[0]] = text
    return statements


def _parser_name(text: str) -> str:
    name = "parse_log_" + text.removeprefix("parse_log_")
    if name not in PARSERS:
        raise argparse.ArgumentTypeError(choices(name, PARSERS))
    return name


def make_parser() -> argparse.ArgumentParser:
    parser = preprocessing.make_parser("uni_agent.tasks.own_repo", __doc__, FILE_NAME)
    add, count = parser.add_argument, preprocessing.count
    add("--repo", required=True, metavar="DIR", help="the git repository, on this machine")
    add("--image", required=True, help="an image with the repository in /testbed, and all that its tests need")
    add(
        "--test-cmd",
        required=True,
        metavar="BASH",
        help="a command that builds if needed and prints each test's result; {files} stands for the changed test files",
    )
    add("--commits", nargs="+", default=[], metavar="REV", help="commits, or ranges such as v1.0..main")
    add("--patches", nargs="+", default=[], metavar="FILE", help="files from `git diff` or `git format-patch`")
    add("--base", default="HEAD", metavar="REV", help="the commit that the patch files apply to (default: HEAD)")
    add("--statements", metavar="FILE", help="problem statements to use in place of the commit messages")
    add(
        "--log-parser",
        default=DEFAULT_PARSER,
        type=_parser_name,
        metavar="NAME",
        help="the parser for the output of the tests (default: %(default)s)",
    )
    add("--test-files", nargs="+", metavar="GLOB", help="names of test files and folders (default: the usual ones)")
    add("--provider", default="local", help="the sandbox provider (default: %(default)s)")
    add("--network", action="store_true", help="give the tests a network")
    add("--timeout", type=count, default=1800, metavar="SECONDS", help="the limit for one test run (default: 1800)")
    add("--repeats", type=count, default=2, metavar="N", help="test runs before and after each change (default: 2)")
    add("--concurrency", type=count, default=4, metavar="N", help="changes that are tested at once (default: 4)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    target = user_path(args.local_save_dir) / FILE_NAME

    def write(left_out: Counter[str]) -> int:
        made = asyncio.run(RowMaker(args).make_rows(left_out))
        if not made:
            raise BadInput("none of the changes gave a row.")
        return rows.write(made, rows.metadata_of(made[0]), target)

    return report(write, target)


if __name__ == "__main__":
    sys.exit(main())
