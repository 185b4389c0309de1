"""Have the daemon hold a sandbox's image: pull it or build it, once however many rollouts wait."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import hashlib
import re
import sys
import time
from collections.abc import AsyncIterator, Mapping

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.container import context_folder, context_hash
from uni_agent.sandbox.docker.client import Client
from uni_agent.sandbox.image_map import is_absent, is_throttled, qualified
from uni_agent.sandbox.provider import cache_folder
from uni_agent.sandbox.pumped import pauses

TIMEOUT = 3600
REPORT_EVERY = 10
NETWORK_TROUBLE = r"i/o timeout|connection (refused|reset)|handshake timeout|temporary failure|connect to the Docker"


def build_tag(files: Mapping[str, bytes], platform: list[str]) -> str:
    return f"localhost/uni-agent-build:{context_hash(files, ' '.join(platform))}"


async def pull(client: Client, image: str, platform: list[str], policy: str) -> None:
    if policy != "always" and await _has(client, image):
        return
    if policy == "never":
        raise Fault(Kind.IMAGE_MISSING, f"image '{image}' is missing and pull_policy is 'never'. Pull it first.")
    async with _turn(image):
        if policy != "always" and await _has(client, image):
            return
        complaint = await _fetch(client, f"pulling {image}", ["pull", *platform, qualified(image)])
    if complaint and is_absent(complaint):
        mend = "Check its name and `docker login`, or point sandbox.image_map at a mirror."
        raise Fault(Kind.IMAGE_MISSING, f"image '{image}' is missing: {complaint}. {mend}")
    if complaint:
        raise Fault(start_kind(complaint), f"cannot pull '{image}': {complaint}")


async def build(client: Client, files: Mapping[str, bytes], platform: list[str]) -> None:
    tag = build_tag(files, platform)
    async with _turn(tag):
        if await _has(client, tag):
            return
        with context_folder(files) as folder:
            words = ["build", "--force-rm", *platform, "--tag", tag, str(folder)]
            complaint = await _fetch(client, f"building {tag}", words)
    if complaint:
        passing = re.search(NETWORK_TROUBLE, complaint, re.IGNORECASE)
        kind = start_kind(complaint, Kind.SANDBOX_START if passing else Kind.SETUP_FAILED)
        raise Fault(kind, f"the task's Dockerfile does not build: {complaint}")


def start_kind(complaint: str, otherwise: Kind = Kind.SANDBOX_START) -> Kind:
    return Kind.DISK_FULL if "no space left on device" in complaint.lower() else otherwise


async def _has(client: Client, image: str) -> bool:
    answer = await client.ask("image", "inspect", "--format", "{{.Id}}", image)
    if not answer.ok and not re.search("no such|not known|not found|invalid|pars", answer.complaint, re.IGNORECASE):
        raise Fault(Kind.SANDBOX_START, f"cannot look for image '{image}': {answer.complaint}")
    return answer.ok


async def _fetch(client: Client, title: str, words: list[str]) -> str:
    """Run a pull or a build with progress, again while the registry throttles. Returns its complaint, if it failed."""
    started, last = time.monotonic(), "waiting for the registry"
    waits = pauses(longest=300)

    def watch(data: bytes) -> None:
        nonlocal last
        last = data.decode(errors="replace").strip().rpartition("\n")[2] or last

    async def report() -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY)
            _say(f"{title}: {time.monotonic() - started:.0f} s, {''.join(filter(str.isprintable, last))[:160]}")

    _say(title)
    reporter = asyncio.create_task(report())
    try:
        while not (answer := await client.follow(*words, timeout=TIMEOUT, watch=watch)).ok:
            if not is_throttled(answer.complaint) or time.monotonic() - started > 6 * TIMEOUT:
                output = answer.text[-1000:] if words[0] == "build" else ""
                return f"{output}\n{answer.complaint}".strip() or "no reason was given"
            await asyncio.sleep(next(waits))
    finally:
        reporter.cancel()
    _say(f"{title}: done in {time.monotonic() - started:.0f} s")
    return ""


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.asynccontextmanager
async def _turn(image: str) -> AsyncIterator[None]:
    """Keep this user's other processes off an image. With no lock to be had, they merely repeat the work."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            folder = cache_folder() / "locks"
            folder.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context(open(folder / hashlib.sha256(image.encode()).hexdigest()[:32], "w"))
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                await asyncio.sleep(0.25)
        yield
