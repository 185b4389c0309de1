"""Pulling and building images for the `docker` provider, and removing those past the disk budget."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import orjson

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.build_context import context_folder, context_hash
from uni_agent.sandbox.image_cache import CachedImage, ImageCache, Record, log, read_record
from uni_agent.sandbox.image_map import DEFAULT_IMAGE, NETWORK_TROUBLE, is_absent, platform_of, qualified
from uni_agent.sandbox.provider import SandboxSpec, cache_folder
from uni_agent.sandbox.providers.docker.client import Client
from uni_agent.sandbox.providers.docker.limits import Engine
from uni_agent.sandbox.providers.programs import fetch, image_lock
from uni_agent.sandbox.sharing import forget, once

NO_SUCH_IMAGE = re.compile(r"no such image|image not known|unable to find image", re.IGNORECASE)


class DockerCache(ImageCache):
    """One daemon's images. Their records are in the user's cache folder, which several machines may share."""

    def __init__(self, client: Client, address: str) -> None:
        super().__init__(cache_folder() / "docker-images" / _hashed(f"{socket.gethostname()} {address}"))
        self.client = client
        self.address = address

    def record_files(self) -> Iterable[Path]:
        return self.folder.glob("*.json")

    async def engine(self) -> Engine:
        key = "docker info", self.client.program, self.address
        return await once(key, lambda: Engine.of(self.client, is_local(self.address)))

    async def disk(self) -> Path | None:
        return (await self.engine()).folder

    async def remove(self, path: Path, record: Record) -> bool:
        """It is not forced, so the daemon keeps an image that any container uses."""
        found = await _inspect(self.client, record.reference)
        is_ours = found is not None and _identity(found) == record.identity
        if is_ours and not (await self.client.run("rmi", record.reference)).ok:
            return False
        path.unlink(missing_ok=True)
        return is_ours


class DockerImage(CachedImage):
    cache: DockerCache

    def __init__(self, cache: DockerCache, spec: SandboxSpec, platform: str | None, policy: str) -> None:
        self.name = spec.image or DEFAULT_IMAGE
        platform = platform or platform_of(self.name)
        self.platform_flags = ["--platform", platform] if platform else []
        self._files = None if spec.image else spec.build
        if self._files:
            self.name = build_tag(self._files, self.platform_flags)
        self._policy = "missing" if self._files else policy
        self._client = cache.client
        self._key = "docker image", cache.address, spec.label, self.name, platform
        super().__init__(cache, cache.folder / f"{_hashed(qualified(self.name).removesuffix(':latest'))}.json")

    async def ensure(self) -> None:
        """The daemon is asked once for all sandboxes of a run, until `forget` is called."""
        await once(self._key, self._fetch_if_needed)
        await self.lock()

    def forget(self) -> None:
        forget(self._key)

    async def _fetch_if_needed(self) -> None:
        if self._policy != "always" and await _inspect(self._client, self.name):
            return
        if self._policy == "never":
            raise Fault(
                Kind.IMAGE_MISSING, f"image '{self.name}' is missing and pull_policy is 'never'. Pull it first."
            )
        async with image_lock(self.name):
            before, record = await _inspect(self._client, self.name), read_record(self.record)
            if before and self._policy != "always":  # another process has just pulled it
                return
            if before and not (record and record.identity == _identity(before)):  # it stays the user's own
                await self._pull()
            else:
                await self.pull_within_budget(lambda: self._recorded(self._build if self._files else self._pull))

    async def _pull(self) -> None:
        words = ["pull", *self.platform_flags, qualified(self.name)]
        stderr = await fetch(self._client, f"pulling {self.name}", words)
        if stderr and is_absent(stderr):
            fix = "Check its name and `docker login`, or point sandbox.image_map at a mirror."
            raise Fault(Kind.IMAGE_MISSING, f"image '{self.name}' is missing: {stderr}. {fix}")
        if stderr:
            raise Fault(start_kind(stderr), f"cannot pull '{self.name}': {stderr}")

    async def _build(self) -> None:
        assert self._files
        with context_folder(self._files) as folder:
            words = ["build", "--force-rm", *self.platform_flags, "--tag", self.name, str(folder)]
            stderr = await fetch(self._client, f"building {self.name}", words)
        if stderr:
            transient = re.search(NETWORK_TROUBLE, stderr, re.IGNORECASE)
            kind = start_kind(stderr, Kind.SANDBOX_START if transient else Kind.SETUP_FAILED)
            raise Fault(kind, f"the task's Dockerfile does not build: {stderr}")

    async def _recorded(self, make: Callable[[], Awaitable[None]]) -> None:
        await make()
        if not (found := await _inspect(self._client, self.name)):
            return
        record = Record(reference=self.name, layers=await _layers(self._client, found), identity=_identity(found))
        draft = self.record.with_suffix(".draft")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(record.model_dump_json(), "utf-8")
            await self.lock(draft)
            draft.replace(self.record)
        except OSError as error:
            log.warning("%s will not be removed to keep images within their disk budget: %s", self.name, error)


def is_local(address: str) -> bool:
    return address.startswith("unix://") or not (address or os.environ.get("CONTAINER_HOST"))


def build_tag(files: Mapping[str, bytes], platform: list[str]) -> str:
    return f"localhost/uni-agent-build:{context_hash(files, ' '.join(platform))}"


def start_kind(stderr: str, otherwise: Kind = Kind.SANDBOX_START) -> Kind:
    return Kind.DISK_FULL if "no space left on device" in stderr.lower() else otherwise


async def _inspect(client: Client, image: str) -> dict[str, Any] | None:
    answer = await client.run("image", "inspect", image)
    if answer.ok:
        with contextlib.suppress(ValueError, LookupError):
            return dict(orjson.loads(answer.text)[0])
    elif re.search("no such|not known|not found|invalid|pars", answer.stderr, re.IGNORECASE):
        return None
    raise Fault(Kind.SANDBOX_START, f"cannot look for image '{image}': {answer.stderr or answer.text[:200]}")


def _identity(image: dict[str, Any]) -> str:
    """Docker also notes when an image was last tagged, which shows if the user has pulled or tagged it since."""
    return f"{image['Id']} {(image.get('Metadata') or {}).get('LastTagTime')}"


async def _layers(client: Client, image: dict[str, Any]) -> dict[str, int]:
    """The size of each layer. The history has sizes, with zeros for steps that add nothing, but no digests."""
    history = await client.run("history", "--human=false", "--format", "{{.Size}}", image["Id"])
    sizes = [int(line) for line in reversed(history.text.splitlines()) if line.isdecimal() and int(line)]
    digests = (image.get("RootFS") or {}).get("Layers") or []
    if not sizes or len(sizes) > len(digests):
        return {image["Id"]: image.get("Size") or 0}
    last = len(sizes) - 1  # which takes all digests, in case an empty layer has shifted the rest
    return {
        _hashed(f"{digests[: index + 1 if index < last else None]} {size}"): size for index, size in enumerate(sizes)
    }


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
