"""The SDK, loaded when used, and the kinds of its errors."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.image_map import is_throttled
from uni_agent.sandbox.providers.cloud import THROTTLE_PATIENCE, require_extra
from uni_agent.sandbox.providers.streams import pauses

T = TypeVar("T")
TOKENS = ("MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET")


class Throttled(Fault):
    """Modal asks us to come back later."""


def sdk() -> Any:
    require_extra("modal", "modal")
    return importlib.import_module("modal")


@contextlib.contextmanager
def faults(kind: Kind, doing: str, *, build: Kind = Kind.IMAGE_MISSING) -> Iterator[None]:
    """Turn what the SDK raises into a Fault, of `kind` unless it is known better."""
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


async def patiently(work: Callable[[], Awaitable[T]]) -> T:
    """Do `work`, and again for as long as it is throttled."""
    give_up, waits = time.monotonic() + THROTTLE_PATIENCE, pauses()
    while True:
        try:
            return await work()
        except Throttled:
            if time.monotonic() > give_up:
                raise
        await asyncio.sleep(next(waits))


async def call(kind: Kind, doing: str, work: Callable[[], Awaitable[T]], *, build: Kind = Kind.IMAGE_MISSING) -> T:
    async def attempt() -> T:
        with faults(kind, doing, build=build):
            return await work()

    return await patiently(attempt)
