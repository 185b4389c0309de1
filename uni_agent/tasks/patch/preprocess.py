"""The preprocess command of a published task set. It streams, so memory does not grow with the size of the set."""

from __future__ import annotations

import argparse
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from uni_agent.errors import BadInput
from uni_agent.files import user_path
from uni_agent.schema import KeyProblem, parse
from uni_agent.tasks import preprocessing, sources
from uni_agent.tasks.base import TaskOptions
from uni_agent.tasks.patch import rows
from uni_agent.tasks.patch.metadata import image_in
from uni_agent.tasks.patch.task import PatchTask

Record = dict[str, Any]
_MAKERS = ("princeton-nlp", "swe-bench", "nebius", "swe-gym", "r2e-gym")


class LeftOut(Exception):
    """A row that cannot run. The first argument is the reason under which it is counted; a second adds details."""


@dataclass(frozen=True)
class TaskSet:
    name: str  # of the family
    task: type[PatchTask[Any]]
    dataset: str
    split: str
    file_name: str
    adapt: Callable[[Record], Record] = dict  # from a published row to the keys of the metadata; may raise LeftOut
    optional_keys: tuple[str, ...] = ()  # written only if they are set
    unwritten_keys: tuple[str, ...] = ()
    derives_image: bool = True  # whether each instance has an image that is named after its id

    def convert(self, record: Record, source: str) -> Record:
        """One row for `uni-agent run`. Raises LeftOut, or KeyProblem for a malformed record."""
        if "problem_statement" not in record:
            raise KeyProblem("problem_statement", "is missing. Add it.")
        if not isinstance(record["problem_statement"], str | None):
            raise KeyProblem("problem_statement", "must be text.")
        if not (image := image_in(record)) and not self.derives_image:
            raise LeftOut("no image")
        given = self.adapt({key: value for key, value in record.items() if value is not None})
        if not given.get("problem_statement", "").strip():
            raise LeftOut("an empty problem statement")
        metadata = parse(self.task.Config, given)
        values = {key: getattr(metadata, key) for key in self._keys()}
        values = {key: value for key, value in values.items() if value or key not in self.optional_keys}
        return rows.make_row(
            self.name, source, image or self.task(metadata, TaskOptions()).default_image() or "", values
        )

    def _keys(self) -> list[str]:
        return [*(key for key in self.task.Config.model_fields if key not in self.unwritten_keys), "problem_statement"]

    def output_name(self, source: str, split: str) -> str:
        """Each published set and split has a name of its own, so that none overwrites another."""
        if not sources.is_published(source) or (source.lower(), split) == (self.dataset.lower(), self.split):
            return self.file_name
        owner, _, name = source.lower().partition("/")
        words = [owner if owner not in _MAKERS else "", name, split if split != self.split else ""]
        return re.sub(r"[^a-z0-9]+", "_", " ".join(words).lower()).strip("_") + ".parquet"

    def main(self, argv: Sequence[str] | None = None) -> int:
        parser = self.make_parser()
        args = parser.parse_args(argv)
        target = user_path(args.local_save_dir) / self.output_name(args.dataset, args.split)
        if os.path.realpath(os.path.expanduser(args.dataset)) == os.path.realpath(target):
            parser.error(f"{args.dataset} would be overwritten. Choose another --local-save-dir.")
        return report(lambda left_out: self._write(args, target, left_out), target)

    def make_parser(self) -> argparse.ArgumentParser:
        description = f"Turn the rows of {self.dataset}, or of a set like it, into those that `uni-agent run` takes."
        parser = preprocessing.make_parser(f"uni_agent.tasks.{self.name}", description, self.file_name)
        parser.add_argument(
            "--dataset",
            default=self.dataset,
            metavar="SOURCE",
            help="a Hugging Face data set, a folder like one, or a parquet, JSON or JSON Lines file "
            "(default: %(default)s)",
        )
        parser.add_argument(
            "--split",
            default=self.split,
            type=_split,
            metavar="S",
            help="the split of a data set or folder (default: %(default)s)",
        )
        return parser

    def _write(self, args: argparse.Namespace, target: Path, left_out: Counter[str]) -> int:
        files = sources.files_of(args.dataset, args.split)
        shapes = [sources.parquet_shape(path) for path in files]
        unused = [key for key in self.optional_keys if all(shape and key not in shape[1] for shape in shapes)]
        with Progress(console=Console(stderr=True)) as progress:
            bar = progress.add_task("Preparing rows", total=len(files))
            records = _records(files, lambda done: progress.update(bar, completed=done))
            converted = itertools.islice(self._rows(records, args.dataset, left_out), args.max_instances)
            count = rows.write(converted, (key for key in self._keys() if key not in unused), target)
            progress.update(bar, completed=len(files))
        return count

    def _rows(self, records: sources.Records, source: str, left_out: Counter[str]) -> Iterator[Record]:
        """A malformed row of the user's own file is an error. In a published set it is only counted."""
        seen, published = dict[str, str](), sources.is_published(source)
        for place, record in records:
            try:
                row = self.convert(record, source)
            except LeftOut as reason:
                left_out[str(reason)] += 1
                continue
            except KeyProblem as problem:
                if not published:
                    raise BadInput(f"{place}: {problem}") from None
                left_out[str(problem)[:200]] += 1
                continue
            name = rows.metadata_of(row)["instance_id"]
            if seen.setdefault(name, place) == place:
                yield row
            elif published:
                left_out["the instance_id of an earlier row"] += 1
            else:
                raise BadInput(f"{place}: instance_id '{name}' is also that of {seen[name]}. Remove one of the two.")
        if not seen:
            raise BadInput(f"{source} has no rows{' that can run' if left_out else ''}.")


def needs_target_tests(record: Record) -> Record:
    """For training sets, where a row that doing nothing resolves would be rewarded."""
    if record.get("FAIL_TO_PASS") in ([], "[]"):
        raise LeftOut("no FAIL_TO_PASS test")
    return record


def report(write: Callable[[Counter[str]], int], target: Path) -> int:
    """Call `write`, which counts the rows that it leaves out by reason. Print the outcome; return the exit status."""
    left_out = Counter[str]()
    try:
        count = write(left_out)
    except BadInput as error:
        print(f"error: {error}", *_reasons(left_out), sep="\n", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(f"Wrote {_rows(count)} to {target}", *_reasons(left_out), sep="\n")
    return 0


def _reasons(left_out: Counter[str]) -> list[str]:
    return [f"Left out {_rows(count)}: {reason}" for reason, count in left_out.most_common()]


def _rows(count: int) -> str:
    return f"{count} row{'s' * (count != 1)}"


def _records(files: list[Path], show: Callable[[float], None]) -> sources.Records:
    for index, path in enumerate(files):
        for place, record, share in sources.read(path):
            if "extra_info" in record and "problem_statement" not in record:
                raise BadInput(f"{path} is already preprocessed. Give it to `uni-agent run` as --data-path.")
            show(index + share)
            yield place, record


def _split(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", text):
        raise argparse.ArgumentTypeError("must be the name of a split, such as `train`")
    return text
