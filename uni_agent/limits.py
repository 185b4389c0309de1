"""The defaults of a process that are too tight for us: 1,024 open files, and how often cycles are collected."""

from __future__ import annotations

import contextlib
import gc
import resource
from collections.abc import Iterator

from uni_agent.errors import BadInput

FILES_PER_ROLLOUT = 10  # two logs, a connection, the image's record, the sandbox's two, and two channels of two pipes
FILES_SPARE = 128


_rollouts: list[int] = []  # the concurrency of each service in this process


@contextlib.contextmanager
def room_for_files(concurrency: int) -> Iterator[None]:
    """Raise the limit on open files for this many more rollouts at once, or raise BadInput."""
    _rollouts.append(concurrency)
    try:
        _raise_file_limit(sum(_rollouts))
        yield
    finally:
        _rollouts.remove(concurrency)


def _raise_file_limit(concurrency: int) -> None:
    needed = FILES_PER_ROLLOUT * concurrency + FILES_SPARE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise BadInput(
            f"{concurrency} rollouts at once need about {needed} open files, and the limit is {hard}. Raise it "
            f"(`ulimit -n`), spread them with --workers, or use --concurrency "
            f"{max((hard - FILES_SPARE) // FILES_PER_ROLLOUT, 1)}."
        )
    # Not simply the hard limit: sandboxes inherit it, and old programs close every possible file one by one.
    wanted = 2 * needed if hard == resource.RLIM_INFINITY else min(2 * needed, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def lift_file_limit() -> None:
    """To the hard limit, for a gateway: it starts no sandbox, and each request in flight holds two sockets."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def collect_cycles_rarely() -> None:
    """Only in a process of our own. The default of 700 spends a seventh of a large run's time looking for cycles."""
    gc.set_threshold(20_000)
