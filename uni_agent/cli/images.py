"""Turn container images into images of the local provider, in UNI_AGENT_IMAGES. It needs skopeo and umoci."""

from __future__ import annotations

import argparse

from uni_agent.cli import flags
from uni_agent.errors import BadInput, Fault


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["pull"], help="what to do")
    add("images", nargs="*", metavar="IMAGE", help="images to pull, in place of those of --data-path")
    add("--data-path", metavar="FILE", help="pull the images that these rows need [env: DATA_PATH]")
    add("--task-config", metavar="FILE", help="the run's task config, for its sandbox.image and sandbox.image_map")
    add("--set", action="append", metavar="KEY=VALUE", help="override a value of the task config")
    add("--limit", metavar="N", help="pull for the first N rows only")
    add("--instance-ids", nargs="+", action="extend", metavar="ID", help="pull for these rows only")
    add("--jobs", type=int, default=4, metavar="N", help="images to pull at once (default: 4)")
    add("--no-tls-verify", action="store_true", help="allow a registry with plain HTTP or an unknown certificate")


def main(args: argparse.Namespace) -> int:
    import asyncio

    from uni_agent.cli.progress import log_to_terminal
    from uni_agent.cli.text import show
    from uni_agent.sandbox.image_map import check_reference
    from uni_agent.sandbox.providers import settings
    from uni_agent.sandbox.providers.local import pull
    from uni_agent.sandbox.providers.local.images import image_folder, images_folder

    if args.jobs < 1:
        raise BadInput("--jobs must be 1 or more.")
    settings.image_budget_gb()
    if args.images and (args.data_path or args.task_config or args.set):
        raise BadInput("name images, or give --data-path with its config, but not both.")
    images = list(dict.fromkeys(args.images or _images_of_rows(args)))
    wanted = [image for image in images if not (image_folder(image) / "rootfs").is_dir()]
    for image in wanted:
        check_reference(image)
    if wanted:
        pull.require_tools()
    with log_to_terminal():  # the progress of each pull
        failed = asyncio.run(_pull_all(wanted, set(images), args.jobs, not args.no_tls_verify))
    counts = f"{len(wanted) - failed} pulled, {len(images) - len(wanted)} already there, {failed} failed"
    show([f"{counts}: {images_folder()}"])
    return int(failed > 0)


def _images_of_rows(args: argparse.Namespace) -> list[str]:
    from uni_agent.batch.options import RunOptions
    from uni_agent.batch.plan import Plan
    from uni_agent.batch.rows import open_rows
    from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile
    from uni_agent.service.options import parse_options
    from uni_agent.tasks.base import BUILTIN

    given = {name: flags.given(args)[name] for name in ("data_path", "limit", "instance_ids", "set")}
    options = parse_options(RunOptions, given)
    if not options.data_path:
        raise BadInput("--data-path: is missing. Add it, or name the images.")
    if args.task_config:
        config = TaskConfigFile.load(args.task_config, options.set)
    elif args.set:
        raise BadInput("--set changes a task config. Give --task-config too.")
    else:  # the docker provider accepts every row, those with a Dockerfile too
        plain = {"agent": {"name": "nop"}, "sandbox": {"provider": "docker"}}
        config = TaskConfigFile("the default for --task-config", {name: {"name": name, **plain} for name in BUILTIN})
    with open_rows(options.data_path) as data:
        plan = Plan(data, options, Resolver(config, RunEndpoint(by_session=True)))
        rows = plan.configs({row.uid for row in plan.rows})
        return [spec.image for _, row in rows for spec in (row.sandbox, row.grading_sandbox) if spec.image]


async def _pull_all(images: list[str], asked_for: set[str], jobs: int, verify_tls: bool) -> int:
    """Returns how many failed. One that fails does not stop the others, and none that was asked for is removed."""
    import asyncio
    import sys

    from uni_agent.cli.text import show
    from uni_agent.sandbox.image_cache import GB, size_of
    from uni_agent.sandbox.providers.local.cache import LocalCache, LocalImage
    from uni_agent.sandbox.providers.local.images import images_folder
    from uni_agent.sandbox.providers.local.pull import pull

    slots, cache = asyncio.Semaphore(jobs), LocalCache(images_folder())

    async def fails(image: str) -> bool:
        async with slots:
            try:
                with LocalImage(image) as held:
                    await pull(image, held, verify_tls=verify_tls)
                    await cache.trim(spare=asked_for)
            except (Fault, OSError) as error:
                fix = " Check UNI_AGENT_IMAGES and its disk." if isinstance(error, OSError) else ""
                show([f"error: cannot pull {image}: {str(error).rstrip('.')}.{fix}"], sys.stderr)
                return True
        return False

    failed = sum(await asyncio.gather(*map(fails, images)))
    if (records := cache.records()) and (size := size_of(records.values())) > (budget := await cache.budget(records)):
        over = f"pulled images take {size / GB:.3g} GB, and their budget is {budget / GB:.3g} GB"
        show(
            [f"warning: {over}. The next pull will remove some, unless you raise UNI_AGENT_IMAGE_BUDGET_GB."],
            sys.stderr,
        )
    return failed
