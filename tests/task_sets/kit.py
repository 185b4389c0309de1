"""Rows of the training sets, as published and as preprocessed."""

import importlib
import json

import pyarrow.parquet

from tests.support.parts import shared, task_set_images
from tests.swe_bench.kit import Rollout
from uni_agent.config.rows import task_of
from uni_agent.tasks import TaskOptions, load_task

FAMILIES = ("swe_rebench", "swe_bench_multilingual", "swe_smith", "swe_gym", "r2e_gym")


def task_set(family):
    return importlib.import_module(f"uni_agent.tasks.{family}.preprocess").SET


def source_of(family):
    return shared(f"task-sets/rows/{family}.{'parquet' if family == 'swe_bench_multilingual' else 'jsonl'}")


def read(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text().splitlines()]


def published(family, name=""):
    return [row for row in read(source_of(family)) if name in row.get("instance_id", row.get("commit_hash"))]


def runnable(family, name=""):
    """The rows that have an image in `task_set_images(family)`."""
    return [row for row in read(task_set_images(family) / f"{family}.jsonl") if name in row["instance_id"]]


def link_images(folder, *sources):
    """Make `folder` a folder of images that holds those of all `sources`."""
    folder.mkdir(exist_ok=True)
    for source in sources:
        for image in (source / "images").iterdir():
            (folder / image.name).symlink_to(image.resolve())
    return folder


def rollout(family, record, **options):
    task = task_of(task_set(family).convert(record, "test"))
    return Rollout(task["metadata"], task["sandbox"]["image"], load_task(family), **options)


def spec_of(family, metadata, grading="official"):
    task = load_task(family)
    return task(task.Config.model_validate(metadata), TaskOptions(grading=grading)).tests


def preprocessed_spec(family, record, grading="official"):
    return spec_of(family, task_of(task_set(family).convert(record, "test"))["metadata"], grading)
