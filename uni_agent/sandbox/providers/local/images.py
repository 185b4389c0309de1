"""Images of the local provider: a folder with `rootfs/` and, optionally, `image.json`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import orjson
from pydantic import ConfigDict

from uni_agent.errors import BadInput, Fault, Kind
from uni_agent.files import user_path
from uni_agent.sandbox.provider import cache_folder
from uni_agent.schema import Config, EnvVars, parse

DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


class ImageSettings(Config):
    model_config = ConfigDict(extra="ignore")

    workdir: str | None = None
    env: EnvVars | None = None


@dataclass(frozen=True)
class Image:
    rootfs: Path | None
    workdir: str
    env: dict[str, str]
    complete: bool  # it has a system of its own, and needs none of the host's


def images_folder() -> Path:
    return user_path(os.environ.get("UNI_AGENT_IMAGES") or cache_folder() / "images")


def image_folder(reference: str) -> Path:
    name = reference.removesuffix(":latest").replace("/", "_").replace(":", "_")
    if name in ("", ".", "..") or "\0" in name or len(name.encode(errors="replace")) > 255:
        raise BadInput(f"{reference[:300]!r} is not an image reference. Use a name such as 'swebench/sweb.eval.x'.")
    return images_folder() / name


def find_image(reference: str | None) -> Image:
    if not reference:
        return Image(None, "/testbed", {**DEFAULT_ENV, "LANG": "C.UTF-8"}, complete=False)
    folder = image_folder(reference)
    rootfs = (folder / "rootfs").resolve()
    if not rootfs.is_dir():
        raise Fault(
            Kind.IMAGE_MISSING,
            f"image '{reference}' is missing: there is no {folder}/rootfs. "
            "Fetch it with `uni-agent images pull`, or set UNI_AGENT_IMAGES to the folder that has it.",
        )
    settings = _read_settings(folder / "image.json")
    complete = any(_exists_within(rootfs, path) for path in ("bin/sh", "usr/bin/sh"))
    return Image(rootfs, settings.workdir or "/", {**DEFAULT_ENV, **(settings.env or {})}, complete)


def _exists_within(rootfs: Path, path: str) -> bool:
    """An absolute link on the way would lead to the host's file."""
    file = rootfs / path
    return file.parent.resolve().is_relative_to(rootfs) and os.path.lexists(file)


def _read_settings(path: Path) -> ImageSettings:
    try:
        return parse(ImageSettings, orjson.loads(path.read_bytes().removeprefix(b"\xef\xbb\xbf")))
    except FileNotFoundError:
        return ImageSettings()
    except (OSError, orjson.JSONDecodeError, BadInput) as error:
        raise Fault(Kind.SETUP_FAILED, f'{path}: {error}. It should read {{"workdir": "...", "env": {{}}}}.') from None
