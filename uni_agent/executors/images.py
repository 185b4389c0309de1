"""Pull the images of upcoming rollouts on this machine, and keep those of running ones from being removed."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence

from uni_agent.errors import Fault
from uni_agent.sandbox import SandboxSpec, load_provider
from uni_agent.sandbox.image_cache import CachedImage, trim_what_was_in_use

PULLS_AT_ONCE = 2  # few, so that they leave the network to the pulls that rollouts are waiting for


@contextlib.asynccontextmanager
async def holding(specs: Iterable[SandboxSpec]) -> AsyncIterator[list[CachedImage]]:
    """Keep these images, also between one sandbox of an attempt and the next. This pulls nothing."""
    with contextlib.ExitStack() as stack:
        images = []
        for spec in {spec.image: spec for spec in specs if spec.image}.values():
            with contextlib.suppress(Fault):  # starting the sandbox reports it
                if image := await load_provider(spec.provider).cached_image(spec):
                    images.append(stack.enter_context(image))
                    await image.lock()
        yield images


class Prefetcher:
    def __init__(self) -> None:
        self._passed: dict[tuple[str, str | None], asyncio.Event] = {}  # set once the image is no longer upcoming
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(PULLS_AT_ONCE)

    def expect(self, specs: Sequence[SandboxSpec]) -> None:
        """Replace the list of upcoming sandboxes. A pull that has begun goes on, since a rollout may wait for it."""
        upcoming = {(spec.provider, spec.image): spec for spec in specs}
        for key in self._passed.keys() - upcoming:
            self._passed.pop(key).set()
        for key, spec in upcoming.items():
            if key not in self._passed:
                self._passed[key] = asyncio.Event()
                self._tasks.add(task := asyncio.create_task(self._fetch_and_hold(spec, self._passed[key])))
                task.add_done_callback(self._tasks.discard)

    async def _fetch_and_hold(self, spec: SandboxSpec, passed: asyncio.Event) -> None:
        async with holding([spec]) as images:
            for image in images:
                with contextlib.suppress(Fault, OSError):  # the rollout tries again, and reports it
                    async with self._slots:
                        if not passed.is_set() and await image.cache.has_room():
                            await image.ensure()
            await passed.wait()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await trim_what_was_in_use()
