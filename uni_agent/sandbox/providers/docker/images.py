"""Have the daemon hold a sandbox's image: pull it or build it, once however many rollouts wait."""

from __future__ import annotations

import re
from collections.abc import Mapping

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.build_context import context_folder, context_hash
from uni_agent.sandbox.image_map import is_absent, qualified
from uni_agent.sandbox.providers.docker.client import Client
from uni_agent.sandbox.providers.programs import fetch, turn_at

NETWORK_TROUBLE = r"i/o timeout|connection (refused|reset)|handshake timeout|temporary failure|connect to the Docker"


def build_tag(files: Mapping[str, bytes], platform: list[str]) -> str:
    return f"localhost/uni-agent-build:{context_hash(files, ' '.join(platform))}"


async def pull(client: Client, image: str, platform: list[str], policy: str) -> None:
    if policy != "always" and await _has(client, image):
        return
    if policy == "never":
        raise Fault(Kind.IMAGE_MISSING, f"image '{image}' is missing and pull_policy is 'never'. Pull it first.")
    async with turn_at(image):
        if policy != "always" and await _has(client, image):
            return
        complaint = await fetch(client, f"pulling {image}", ["pull", *platform, qualified(image)])
    if complaint and is_absent(complaint):
        mend = "Check its name and `docker login`, or point sandbox.image_map at a mirror."
        raise Fault(Kind.IMAGE_MISSING, f"image '{image}' is missing: {complaint}. {mend}")
    if complaint:
        raise Fault(start_kind(complaint), f"cannot pull '{image}': {complaint}")


async def build(client: Client, files: Mapping[str, bytes], platform: list[str]) -> None:
    tag = build_tag(files, platform)
    async with turn_at(tag):
        if await _has(client, tag):
            return
        with context_folder(files) as folder:
            words = ["build", "--force-rm", *platform, "--tag", tag, str(folder)]
            complaint = await fetch(client, f"building {tag}", words)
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
