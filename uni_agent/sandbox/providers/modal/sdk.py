"""Loading Modal's SDK, and turning its errors into faults."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.image_map import NETWORK_TROUBLE, is_throttled
from uni_agent.sandbox.providers.cloud import Throttled, require_extra, while_throttled

T = TypeVar("T")
TOKENS = ("MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET")
# A spend limit comes as the same class of error as a rate limit, and only its text differs.
SPEND_LIMIT = r"spend(ing)?[ _-]limit|\bbilling\b|\bbudget\b"
INTERRUPTED_BUILD = "terminated due to external shut-down|timed out"


class BuildFailed(Fault):
    """Modal could not build or fetch an image."""


def sdk() -> Any:
    require_extra("modal", "modal")
    return importlib.import_module("modal")


def limit_throttle_wait() -> None:
    """By default the SDK retries without end whatever the server asks it to, so we would never see the reason."""
    if sdk().config.config.get("max_throttle_wait") is None:
        os.environ["MODAL_MAX_THROTTLE_WAIT"] = "10"


@contextlib.contextmanager
def faults(kind: Kind, doing: str, *, build: Kind = Kind.IMAGE_MISSING) -> Iterator[None]:
    """Turn what the SDK raises into a Fault, of `kind` unless the error says more."""
    errors = sdk().exception
    from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

    try:
        yield
    except (errors.Error, GRPCError, ProtocolError, StreamTerminatedError, OSError) as error:
        message = f"Modal could not {doing}: {type(error).__name__}: {error}".rstrip(": ")
        for token in filter(None, map(os.environ.get, TOKENS)):
            message = message.replace(token, "[hidden]")
        if not isinstance(error, errors.ImageBuildError) and re.search(SPEND_LIMIT, message, re.IGNORECASE):
            raise Fault(Kind.SANDBOX_BUDGET, message) from None
        if isinstance(error, errors.ResourceExhaustedError) or is_throttled(message):
            raise Throttled(kind, message) from None
        if isinstance(error, errors.ImageBuildError):
            is_transient = re.search(f"{INTERRUPTED_BUILD}|{NETWORK_TROUBLE}", message, re.IGNORECASE)
            raise BuildFailed(Kind.SANDBOX_START if is_transient else build, message) from None
        if kind is Kind.SANDBOX_START and isinstance(error, errors.AuthError | errors.PermissionDeniedError):
            kind = Kind.SANDBOX_AUTH
        elif kind is Kind.SANDBOX_START and type(error) is errors.InvalidError:
            kind = Kind.SETUP_FAILED
        raise Fault(kind, message) from None


async def call(kind: Kind, doing: str, work: Callable[[], Awaitable[T]], *, build: Kind = Kind.IMAGE_MISSING) -> T:
    async def attempt() -> T:
        with faults(kind, doing, build=build):
            return await work()

    return await while_throttled(attempt)
