"""Turn a container image into an image of the local provider, with no daemon and no root."""

from __future__ import annotations

import asyncio
import hashlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import orjson

from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.sandbox.image_cache import CachedImage, Record
from uni_agent.sandbox.image_map import (
    NETWORK_TROUBLE,
    check_reference,
    is_absent,
    is_on_loopback,
    is_throttled,
    qualified,
)
from uni_agent.sandbox.providers.local import layers
from uni_agent.sandbox.providers.local.images import image_folder
from uni_agent.sandbox.providers.local.scratch import remove_tree
from uni_agent.sandbox.providers.programs import FETCH_TIMEOUT, Program, fetch, image_lock

RECORD = "pulled.json"  # in the folder of an image that we may remove
TRANSIENT = rf"{NETWORK_TROUBLE}|unexpected EOF|: EOF|(status|code):? 5\d\d|did not end in"


def require_tools() -> None:
    if absent := [name for name in ("skopeo", "umoci") if not shutil.which(name)]:
        raise BadInput(f"pulling needs {' and '.join(absent)} on PATH. Install: `apt-get install {' '.join(absent)}`.")


async def pull(reference: str, image: CachedImage, *, verify_tls: bool = True) -> None:
    """The image appears whole or not at all, and locked. What a killed pull left goes with the next."""
    check_reference(reference)
    folder = image_folder(reference)
    work = folder.with_name(f".pulling-{hashlib.sha256(folder.name.encode()).hexdigest()[:16]}")
    async with image_lock(str(folder)):
        if (folder / "rootfs").is_dir():
            await image.lock()
            return
        await asyncio.to_thread(remove_tree, work)
        work.mkdir(mode=0o700, parents=True)
        try:
            await _in_thread(lambda: layers.offer_downloads(image.cache.records(), work / "oci"))
            await _download(reference, work, verify_tls)
            await _unpack(work)
            if verify_tls or is_on_loopback(reference):  # else a run could not pull it again, so it is the user's
                await _in_thread(lambda: _share_and_record(reference, image, work))
                await image.lock(work / "image" / RECORD)
            if image.record.exists() and not folder.is_symlink():  # ours, and its rootfs has been deleted
                folder.rename(work / "pruned")
            (work / "image").rename(folder)
        finally:
            await asyncio.to_thread(remove_tree, work)


async def _in_thread(work: Callable[[], None]) -> None:
    """A cancellation waits for the thread, so that its folder is not removed while it writes there."""
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        await asyncio.shield(running)
    finally:
        await asyncio.wait([running])


def _share_and_record(reference: str, image: CachedImage, work: Path) -> None:
    downloads = layers.keep_downloads(work / "oci", work / "image")
    sizes = layers.share(work / "image", downloads, image.cache.records(), work.name)
    (work / "image" / RECORD).write_text(Record(reference=reference, layers=sizes).model_dump_json(), "utf-8")


async def _download(reference: str, work: Path, verify_tls: bool) -> None:
    source = re.sub(r":[^/@]*@", "@", qualified(reference))  # skopeo takes a tag or a digest, not both
    flags = ["--retry-times=3", "--remove-signatures", *([] if verify_tls else ["--src-tls-verify=false"])]
    words = ["copy", *flags, f"docker://{source}", f"oci:{work}/oci:image"]
    if stderr := await fetch(Program("skopeo"), f"pulling {reference}", words):
        if is_absent(stderr):
            raise Fault(Kind.IMAGE_MISSING, f"{stderr}. Check its name and `skopeo login`, or sandbox.image_map.")
        fix = " For a registry without TLS, add --no-tls-verify." if "HTTP response to HTTPS" in stderr else ""
        raise Fault(kind_of(stderr, Kind.IMAGE_MISSING), stderr + fix)


def kind_of(message: str, otherwise: Kind) -> Kind:
    """The kind of a failed pull. A machine that cannot even look up the registry is offline, so it does not retry."""
    if re.search("no space left on device|disk quota exceeded", message, re.IGNORECASE):
        return Kind.DISK_FULL
    may_pass = is_throttled(message) or (re.search(TRANSIENT, message, re.IGNORECASE) and " lookup " not in message)
    return Kind.SANDBOX_START if may_pass else otherwise


async def _unpack(work: Path) -> None:
    """Every file comes to belong to this user, who is the sandbox's root. So none may keep a setuid bit."""
    image, layout = work / "image", f"{work}/oci:image"
    image.mkdir()
    await _run("umoci", "raw", "unpack", "--rootless", "--image", layout, f"{image}/rootfs")
    await _run("chmod", "-R", "u+rwX,a-s", f"{image}/rootfs")
    config = orjson.loads(await _run("skopeo", "inspect", "--config", f"oci:{layout}")).get("config") or {}
    pairs = (entry.partition("=") for entry in config.get("Env") or [])
    env = {name: value for name, _, value in pairs if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)}
    settings = {"workdir": config.get("WorkingDir") or "/", "env": env}
    (image / "image.json").write_bytes(orjson.dumps(settings, option=orjson.OPT_INDENT_2))


async def _run(program: str, *words: str) -> str:
    answer = await Program(program).run(*words, timeout=FETCH_TIMEOUT)
    if not answer.ok:
        raise Fault(kind_of(answer.stderr, Kind.SETUP_FAILED), f"{program} failed: {answer.stderr}")
    return answer.text
