"""Container image references, and their mapping to a mirror's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator

from uni_agent.errors import BadInput

DEFAULT_IMAGE = "python:3.12"  # of a container provider, for a row that names none
NETWORK_TROUBLE = r"i/o timeout|connection (refused|reset)|handshake timeout|temporary failure|connect to the Docker"
_REFERENCE = re.compile(r"(?!.*://)[A-Za-z0-9][A-Za-z0-9._:/@+-]{0,511}")


def _check_map(mappings: dict[str, str]) -> dict[str, str]:
    for pattern, target in mappings.items():
        if pattern.count("*") > 1 or target.count("*") > pattern.count("*"):
            raise ValueError(f"'{pattern}' may hold one *, and its target one if it does: 'swebench/*: mirror/swe/*'.")
        if not _REFERENCE.fullmatch(target.replace("*", "x")):
            raise ValueError(
                f"the target of '{pattern}' is not an image reference. Write it as 'host/path/*', with no scheme."
            )
    return mappings


ImageMap = Annotated[dict[str, str], AfterValidator(_check_map)]


def map_image(reference: str, mappings: Mapping[str, str]) -> str:
    """Apply the first mapping that fits. `*` stands for any text. A tag in the target replaces the reference's own."""
    for pattern, target in mappings.items():
        expression = re.escape(pattern).replace(r"\*", "(.*)")
        for name in (reference, reference.removesuffix(":latest"), reference.removeprefix("docker.io/")):
            if match := re.fullmatch(expression, name):
                rest = "".join(match.groups())
                if ":" in target.partition("*")[2]:
                    rest = re.sub(r":[^/]*$", "", rest)
                return target.replace("*", rest)
    return reference


def check_reference(reference: str) -> None:
    if not _REFERENCE.fullmatch(reference):
        raise BadInput(f"{reference[:300]!r} is not an image reference. Use a name such as 'swebench/sweb.eval.x'.")


def qualified(reference: str) -> str:
    """The reference with its registry spelt out. Docker assumes it; Podman does not."""
    first, slash, _ = reference.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        return reference
    return f"docker.io/{reference}" if slash else f"docker.io/library/{reference}"


def is_on_loopback(reference: str) -> bool:
    """As with Docker, a registry on this machine's loopback needs no TLS."""
    return bool(re.match(r"(localhost|127(\.\d{1,3}){3}):\d+/", reference))


def platform_of(reference: str) -> str | None:
    """SWE-bench's images say in their name that they exist for one processor only."""
    return "linux/amd64" if ".x86_64." in reference else None


def is_absent(stderr: str) -> bool:
    """Whether a failed pull means that the registry has no such image, or will not show it to this user."""
    signs = (
        "manifest unknown|name unknown|not found|not known|denied|unauthorized|invalid reference|no matching manifest"
    )
    return bool(re.search(signs, stderr, re.IGNORECASE)) and not is_throttled(stderr)


def is_throttled(stderr: str) -> bool:
    return bool(re.search(r"too ?many ?requests|rate limit", stderr, re.IGNORECASE))
