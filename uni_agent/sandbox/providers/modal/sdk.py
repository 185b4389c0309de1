"""Loading Modal's SDK, and turning its errors into faults."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.image_map import is_throttled
from uni_agent.sandbox.providers.cloud import Throttled, require_extra, while_throttled

T = TypeVar("T")
TOKENS = ("MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET")


def sdk() -> Any:
    require_extra("modal", "modal")
    return importlib.import_module("modal")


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
        if isinstance(error, errors.ResourceExhaustedError) or is_throttled(message):
            raise Throttled(kind, message) from None
        if isinstance(error, errors.ImageBuildError):
            kind = build
        elif kind is Kind.SANDBOX_START and isinstance(error, errors.AuthError | errors.PermissionDeniedError):
            kind = Kind.SANDBOX_AUTH
        elif kind is Kind.SANDBOX_START and type(error) is errors.InvalidError:
            kind = Kind.SETUP_FAILED
        raise Fault(kind, message) from None


async def call(kind: Kind, doing: str, work: Callable[[], Awaitable[T]], *, build: Kind = Kind.IMAGE_MISSING) -> T:
    async def attempt() -> T:
        with faults(kind, doing, build=build):
            return await work()

    return await while_throttled(attempt)
