"""Pulling and building images for the `docker` provider."""

from __future__ import annotations

import re
from collections.abc import Mapping

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.build_context import context_folder, context_hash
from uni_agent.sandbox.image_map import NETWORK_TROUBLE, is_absent, qualified
from uni_agent.sandbox.providers.docker.client import Client
from uni_agent.sandbox.providers.programs import fetch, image_lock


def build_tag(files: Mapping[str, bytes], platform: list[str]) -> str:
    return f"localhost/uni-agent-build:{context_hash(files, ' '.join(platform))}"


async def pull(client: Client, image: str, platform: list[str], policy: str) -> None:
    if policy != "always" and await _has(client, image):
        return
    if policy == "never":
        raise Fault(Kind.IMAGE_MISSING, f"image '{image}' is missing and pull_policy is 'never'. Pull it first.")
    async with image_lock(image):
        if policy != "always" and await _has(client, image):
            return
        stderr = await fetch(client, f"pulling {image}", ["pull", *platform, qualified(image)])
    if stderr and is_absent(stderr):
        fix = "Check its name and `docker login`, or point sandbox.image_map at a mirror."
        raise Fault(Kind.IMAGE_MISSING, f"image '{image}' is missing: {stderr}. {fix}")
    if stderr:
        raise Fault(start_kind(stderr), f"cannot pull '{image}': {stderr}")


async def build(client: Client, files: Mapping[str, bytes], platform: list[str]) -> None:
    tag = build_tag(files, platform)
    async with image_lock(tag):
        if await _has(client, tag):
            return
        with context_folder(files) as folder:
            words = ["build", "--force-rm", *platform, "--tag", tag, str(folder)]
            stderr = await fetch(client, f"building {tag}", words)
    if stderr:
        transient = re.search(NETWORK_TROUBLE, stderr, re.IGNORECASE)
        kind = start_kind(stderr, Kind.SANDBOX_START if transient else Kind.SETUP_FAILED)
        raise Fault(kind, f"the task's Dockerfile does not build: {stderr}")


def start_kind(stderr: str, otherwise: Kind = Kind.SANDBOX_START) -> Kind:
    return Kind.DISK_FULL if "no space left on device" in stderr.lower() else otherwise


async def _has(client: Client, image: str) -> bool:
    answer = await client.run("image", "inspect", "--format", "{{.Id}}", image)
    if not answer.ok and not re.search("no such|not known|not found|invalid|pars", answer.stderr, re.IGNORECASE):
        raise Fault(Kind.SANDBOX_START, f"cannot look for image '{image}': {answer.stderr}")
    return answer.ok
